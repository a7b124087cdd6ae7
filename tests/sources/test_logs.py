import base64
import gzip
import json

import pytest
import yaml

from tests.support.log import CLOCK, Log, blame, clock_log, rows, run, statuses, tick

CLOCKED = ["cold", "break", "break"]


def body_of(line):
    return line["response"] if isinstance(line["response"], str) else json.dumps(line["response"])


def har_of(log, encode=False):
    def entry(line):
        text = base64.b64encode(body_of(line).encode()).decode() if encode else body_of(line)
        return {
            "startedDateTime": line["time"],
            "time": 900,
            "request": {
                "method": "POST",
                "url": line["url"],
                "headers": [],
                "postData": {"text": json.dumps(line["request"])},
            },
            "response": {
                "status": 200,
                "headers": [],
                "content": {"text": text, **({"encoding": "base64"} if encode else {})},
            },
        }

    page = {
        "startedDateTime": log.lines[0]["time"],
        "request": {"method": "GET", "url": "https://example.com/"},
        "response": {},
    }
    return json.dumps({"log": {"version": "1.2", "entries": [page, *map(entry, log.lines)]}}, indent=2)


def cassette_of(log):
    def interaction(line):
        body = {"string": gzip.compress(body_of(line).encode())}
        return {
            "request": {"method": "POST", "uri": line["url"], "headers": {}, "body": json.dumps(line["request"])},
            "response": {"status": {"code": 200}, "headers": {"Content-Encoding": ["gzip"]}, "body": body},
        }

    return yaml.safe_dump({"interactions": list(map(interaction, log.lines)), "version": 1})


FORMATS = {
    "log.jsonl": Log.text,
    "log.har": har_of,
    "base64.har": lambda log: har_of(log, encode=True),
    "log.yaml": cassette_of,
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("way", ["file", "gzip", "folder", "stdin", "windows"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_reads_alike(tmp_path, name, way, streamed):
    log = Log(streamed=streamed)
    log.talk(3, change=tick)
    text = FORMATS[name](log)
    data = {"gzip": gzip.compress(text.encode()), "windows": ("\ufeff" + text.replace("\n", "\r\n") + "\r\n").encode()}
    (folder := tmp_path / "logs").mkdir()
    (path := folder / (name + ".gz" * (way == "gzip"))).write_bytes(data.get(way, text.encode()))
    source = {"folder": folder, "stdin": "-"}.get(way, path)
    verdicts = list(map(json.loads, run("check", source, "--json", stdin=text, status=1).stdout.splitlines()))
    assert (statuses(verdicts), blame(verdicts[2])) == (CLOCKED, [CLOCK])
    assert [each["tokens"] for each in verdicts] == [each["tokens"] for each in log.verdicts()]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{not json", "JSON"),
        ("[1]", "object"),
        ('{"url": "https://api.anthropic.com/v1/messages"}', "request"),
        ('{"request": {"messages": []}}', "--dialect"),
        ('{"url": "https://api.anthropic.com/v1/messages", "request": {}, "time": "03/11/2026"}', "time"),
    ],
)
def test_a_bad_line_is_named_and_the_rest_are_read(tmp_path, line, cause):
    first, *rest = clock_log(3).text().splitlines()
    (path := tmp_path / "log.jsonl").write_text("\n".join([first, line, *rest]))
    result = run("check", path, "--json", status=2)
    assert result.stderr.startswith(f"{path}:2: ") and cause in result.stderr
    assert [json.loads(each)["line"] for each in result.stdout.splitlines()] == [1, 3, 4]


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_cut_short_gets_a_message(tmp_path, name):
    data = gzip.compress(FORMATS[name](clock_log(3)).encode())
    (path := tmp_path / f"{name}.gz").write_bytes(data[: len(data) // 2])
    assert run("check", path, status=2).stderr.startswith(str(path))


def test_a_missing_file_gets_a_message(tmp_path):
    assert "No such file" in run("check", tmp_path / "nothing.jsonl", status=2).stderr


def test_lines_that_generate_nothing_get_no_verdict():
    log = clock_log(3)
    log.lines.insert(1, {**log.lines[0], "url": "https://api.anthropic.com/v1/messages/count_tokens"})
    log.lines.insert(1, {**log.lines[0], "method": "GET"})
    assert statuses(log.verdicts()) == CLOCKED


def test_bare_requests_are_judged_by_prediction(tmp_path):
    log = clock_log(3)
    log.lines = [{"request": line["request"]} for line in log.lines]
    verdicts = rows("check", log.save(tmp_path / "log.jsonl"), "--dialect", "anthropic")
    assert (statuses(verdicts), verdicts[2]["evidence"], verdicts[2]["time"]) == (CLOCKED, "predicted", None)

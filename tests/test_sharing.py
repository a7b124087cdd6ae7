"""What leaves the machine quotes only the program's own text, and a narrowed report only its own scope."""

import json
import re

import pytest

from tests.support.chat import Chat, prose
from tests.support.log import Log, python, rows, run, tick

ROLE = f"You answer questions about parcels for our shop.\n{prose('role', 1500)}"
TENANTS = ["aspen", "birch", "cedar"]
PRIVATE = [*TENANTS, "@mail", "Ms Quill", "1984"]


def service(tenants=TENANTS, count=12, *, has_clock=True):
    """One-shot requests. Each tenant has a policy under a heading, and a tool, of its own."""
    log = Log()
    for number in range(count):
        tenant = tenants[number % len(tenants)]
        clock = f"Time now: 2026-11-03 09:{number:02}:00\n" * has_clock
        customer = (
            f"Customer: Ms Quill{'abcdefghijklmnop'[number]}, {tenant}{number}@mail.example, born 1984-02-{number + 10}"
        )
        sections = {
            "Session": clock + customer,
            "Role": ROLE,
            f"Terms {tenant.title()}": f"{tenant} refunds in secret.",
        }
        chat = Chat(sections, {"track": prose("track", 60)}).ask(f"Where is parcel {number} of {tenant}?")
        log.send(chat, tags={"tenant": tenant})
    return log


def own_tools():
    """A request that lacks the tool, and the section, that another tenant's had just before."""
    log = Log()
    for number, tenant in enumerate(["cedar", "aspen", "birch"]):
        chat = Chat({"Role": ROLE}, {"track": prose("track", 600)}).ask(f"Parcel {number}")
        if tenant != "aspen":
            chat.tools[f"{tenant}_refund"] = chat.sections[f"Terms {tenant.title()}"] = "Refunds."
        log.send(chat, tags={"tenant": tenant})
    return log


def clocked():
    """Only the clock varies, so each request is compared with another tenant's."""
    log = Log()
    for number, tenant in enumerate(TENANTS * 2):
        chat = Chat({"Session": f"Time now: 2026-11-03 09:{number:02}:00", "Role": ROLE}, {})
        log.send(chat.ask(f"Parcel {number}"), tags={"tenant": tenant})
    return log


def reports(folder, *options):
    for name in ("r.html", "r.md"):
        run("report", "--output", folder / name, "--force", *options)
    return "".join((folder / name).read_text() for name in ("r.html", "r.md"))


def found_in(text, words):
    return [word for word in words if word.lower() in text.lower()]


@pytest.mark.parametrize("log", [service(), service(has_clock=False), own_tools()], ids=["clock", "customer", "tools"])
def test_a_report_describes_what_varies_and_text_quotes_it(store, tmp_path, log):
    run("import", "-", stdin=log.text())
    text = reports(tmp_path)
    assert (found_in(text, PRIVATE), "You answer questions about parcels" in text) == ([], True)
    if rows("why"):  # a report quotes only what its problems are about
        assert " characters]" in text
        assert found_in(reports(tmp_path, "--text"), TENANTS)


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    "log",
    [service(), service(has_clock=False), service(["birch"]), own_tools()],
    ids=["clock", "customer", "one tenant", "tools"],
)
def test_the_cost_gate_quotes_only_own_text(tmp_path, log, is_reversed):
    steady = Log()
    for number in range(6):
        chat = Chat(
            {"Role": ROLE, "Terms Aspen": f"aspen refunds in secret. {prose('terms', 200)}"}, {"aspen_pay": "Pays."}
        )
        steady.send(chat.ask(f"Parcel {number}"), tags={"tenant": "aspen"})
    for line in (*steady.lines, *log.lines):
        line["tags"]["workload"] = "parcels"
    sides = [steady.save(tmp_path / "a.jsonl"), log.save(tmp_path / "b.jsonl")][:: -1 if is_reversed else 1]
    assert found_in(run("compare", *sides).stdout, PRIVATE)
    said = run("compare", *sides, "--max-increase-percent", 10_000).stdout
    assert (found_in(said, PRIVATE), " characters]" in said) == ([], True)


def test_the_cost_gates_plan_names_no_tenants_section(tmp_path):
    def change(chat, turn):
        chat.sections["Terms Aspen"] = f"Time: 09:00:{turn:02}"

    log = Log()
    log.talk(14, change=change, tags={"tenant": "aspen"})
    sides = log.save(tmp_path / "a.jsonl"), log.save(tmp_path / "b.jsonl")
    [step, _] = [line for line in run("compare", *sides).stdout.splitlines() if " 1. " in line]
    assert "Terms Aspen" in step
    assert found_in(run("compare", *sides, "--max-increase-percent", 10).stdout, PRIVATE) == []


def test_a_clock_is_quoted_with_the_fixed_words_before_it(tmp_path):
    run("import", "-", stdin=clocked().text())
    assert "+ Time now: 2026-11-03 09:05:00" in reports(tmp_path)


@pytest.mark.parametrize("tags", [{"tenant": "aspen"}, {}], ids=["one tenant", "one conversation"])
def test_text_that_only_one_has_sent_is_not_quoted_even_as_a_name(tmp_path, tags):
    def change(chat, turn):
        chat.sections["Clock"] = f"2026-11-03 09:00:0{turn}"

    log = Log()
    for number in range(3 if tags else 1):
        chat = Chat({"Rubric for aspen": f"Grade by the aspen rubric only.\n{ROLE}"}, {}).ask(f"Essay {number}")
        log.talk(3, chat.ask("Yes."), change, tags=tags)
    run("import", "-", stdin=log.text())
    assert "Grade by the aspen rubric" in run("workloads").stdout
    text = reports(tmp_path)
    assert (found_in(text, ["aspen"] if tags else ["aspen rubric"]), "09:00:02" in text) == ([], True)


def test_repeats_of_one_request_do_not_make_its_text_fixed(tmp_path):
    log = Log()
    for _ in range(6):
        log.send(Chat({"Role": ROLE}, {}, marked=False).ask("My name is Ms Quill and I owe you money."))
    run("import", "-", stdin=log.text())
    assert found_in(reports(tmp_path), PRIVATE) == []


@pytest.mark.parametrize(
    ("log", "has_loss"),
    [(service(), True), (service(has_clock=False), True), (own_tools(), False)],
    ids=["clock", "customer", "tools"],
)
def test_a_narrowed_report_shows_nothing_of_the_other_tenants(store, tmp_path, log, has_loss):
    run("import", "-", stdin=log.text())
    assert found_in(run("why", "--json").stdout + run("turns", "--json").stdout, ["cedar"])
    scope = "--tag", "tenant=aspen"
    shown = reports(tmp_path, "--text", *scope) + run("export", *scope).stdout
    for command in ("why", "workloads", "whatif", "prefixes", "turns", "bill"):
        shown += run(command, *scope).output + run(command, "--json", *scope).output
    assert found_in(shown, ["birch", "cedar"]) == []
    lost = [sum(turn["tokens"]["lost"] for turn in rows("turns", *scope)), rows("why", *scope)]
    assert (lost[0] > 0) == has_loss
    assert lost[0] == sum(row["lost_tokens"] for row in lost[1] if row["pattern"] or row["evidence"] == "reported")


def test_half_a_diff_says_why_it_is_half():
    run("import", "-", stdin=clocked().text())
    said = run("why", "--tag", "tenant=aspen").stdout
    assert ("+ Time now: 2026-11-03 09:03:00" in said, "09:02:00" in said) == (True, False)
    assert "is outside this report" in said


HOST = """
import json, logging, sys, httpx2, breakwatch
logging.basicConfig()
breakwatch.core.settings.update({"run_export": True})
client = breakwatch.wrap(httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=reply))))
for line in map(json.loads, open(sys.argv[1])):
    reply = line["response"]
    with breakwatch.tags(tenant=line["tags"]["tenant"][::-1]):
        client.post("http://127.0.0.1:9/v1/messages", json=line["request"])
    assert breakwatch.flush(60)
"""


def test_logs_spans_and_annotations_name_no_tenants_section_or_tool(collector, tmp_path):
    def change(chat, turn):
        chat.sections[f"Terms {tenant.title()}"] = chat.sections["Environment"] = (
            f"Time: 09:00:0{turn}\n{prose('time')}"
        )
        chat.tools[f"{tenant}_refund"] = f"Refunds. Left: {turn}"

    log = Log()
    for tenant in TENANTS * 2:
        log.talk(3, Chat({"Role": ROLE}).ask(f"Parcel {len(log.lines)}").ask("Yes."), change, tags={"tenant": tenant})
    file = log.save(tmp_path / "log.jsonl")
    assert found_in(json.dumps([turn["findings"] for turn in rows("check", file)]), TENANTS) == TENANTS
    logged = python(HOST, file, env=collector.environment).stderr
    exported = b"".join(request.body for request in collector.received).decode(errors="replace")
    annotated = run("check", file, "--format", "github", status=1).stdout
    for text in (logged, exported, annotated):
        assert (found_in(text, TENANTS), "tools > [name, 12 characters]" in text) == ([], True)
    assert "system > Environment" in annotated


@pytest.mark.parametrize(
    ("line", "is_quoted"),
    [
        ("Now: 2026-11-03 09:0{}:00", True),
        ("Now: 179369640{}", True),
        ("Trace: 5d9d21a4-328b-4073-8c37-545d4726681{}", True),
        ("Caller: 171859710{}", False),
        ("Surgery: 2026-11-1{}", False),
        ("Born: 1984-02-03 04:1{}", False),
    ],
)
def test_only_a_real_clock_or_id_is_quoted(tmp_path, line, is_quoted):
    log = Log()
    for number in range(4):
        log.send(Chat({"Session": line.format(number), "Role": ROLE}, {}).ask(f"Parcel {number}"))
    run("import", "-", stdin=log.text())
    assert (line.format(3) in reports(tmp_path), line.format(3) in run("why").stdout) == (is_quoted, True)


def test_a_heading_of_the_only_conversation_that_may_name_someone_is_not_quoted(tmp_path):
    log = Log()
    log.talk(3, change=lambda chat, turn: chat.sections.update({"Notes on Ms Quill": f"Seen at 09:00:0{turn}"}))
    run("import", file := log.save(tmp_path / "log.jsonl"))
    assert found_in(reports(tmp_path) + run("check", file, "--format", "github", status=1).stdout, PRIVATE) == []


def test_a_conversation_counts_only_its_turns_in_scope(tmp_path):
    log = Log()
    chat = log.talk(2, change=tick, tags={"tenant": "aspen"})
    log.talk(4, chat, lambda chat, turn: tick(chat, turn + 2), tags={"tenant": "birch"})
    run("import", "-", stdin=log.text())
    lost = rows("turns")[1]["tokens"]["lost"]
    text = reports(tmp_path, "--tag", "tenant=aspen")
    assert f"Lost {lost:,} tokens" in text
    assert re.findall(r"<td>(\d+)</td>", text.partition("<th>request</th>")[2].partition("</tr>")[0]) == ["1", "2"]

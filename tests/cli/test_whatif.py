"""Each prediction is held against really running the mended program."""

from itertools import permutations

import pytest

from breakwatch.cli.demo import play
from breakwatch.demo import workplace as given
from breakwatch.demo.agents import FirstAgent
from tests.support.cache import Cache
from tests.support.chat import Chat, prose
from tests.support.log import Log, clock_log, rows, run, tick


class Reminding(FirstAgent):
    def remind(self, text):
        self.messages[-1]["content"].append({"type": "text", "text": f"<system-reminder>\n{text}\n</system-reminder>"})


class ClockInMessages(Reminding):
    def system(self):
        was, self.workplace.shows_seconds = self.workplace.shows_seconds, False
        try:
            return super().system()
        finally:
            self.workplace.shows_seconds = was

    def request(self):
        if self.workplace.shows_seconds:
            self.remind(self.workplace.clock())
        return super().request()


class RulesHeld(Reminding):
    has_news = False

    def notice_rules(self):
        self.has_news = True

    def request(self):
        if self.has_news:
            self.remind(self.workplace.rules)
            self.has_news = False
        return super().request()


class ToolsWhole(FirstAgent):
    def plan(self, is_on):
        pass

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.tools.append(given.LATE_TOOL)

    def connect(self, tool):
        pass


class SummaryOnThePrefix(FirstAgent):
    def summary_request(self):
        return self.request()


class HandsOff(FirstAgent):
    def delegate(self, task):
        history, self.messages = self.messages, []
        super().delegate(task)
        self.messages = history + self.messages


def played(kind, db, day):
    """Unread tokens, and the input bill from the provider's own figures at its list prices."""
    play(kind, str(db), days=range(day, day + 1))
    unread = usd = 0
    for verdict in rows("turns", "--db", db):
        whole, read, written = (verdict["tokens"][name] for name in ("input", "read", "write"))
        price = {given.MODEL: 3e-6, given.CHEAPER_MODEL: 1e-6}[verdict["model"]]
        unread += whole - read
        usd += price * (whole - read - written + 0.1 * read + 1.25 * written)
    return unread, usd


@pytest.mark.parametrize(
    ("remedy", "section", "mended"),
    [
        ("move_to_tail", "system > Environment", ClockInMessages),
        ("hold", "system > Project rules", RulesHeld),
        ("keep_tools", None, ToolsWhole),
        ("reuse_prefix", None, SummaryOnThePrefix),
        ("hand_off", None, HandsOff),
    ],
)
def test_each_saving_in_the_demo_is_within_5_percent_of_the_real_one(db, tmp_path, remedy, section, mended):
    day = 4 if remedy == "move_to_tail" else 3  # the clock comes on the fifth day, and hides the other faults
    before, after = played(FirstAgent, db, day), played(mended, tmp_path / "mended.db", day)
    [line] = rows("whatif", "--db", db, "--remedy", f"{remedy}={section or ''}")
    assert line["saved_tokens"] == pytest.approx(before[0] - after[0], rel=0.05)
    assert line["saved_usd"] == pytest.approx(before[1] - after[1], rel=0.05)


def whatif(log, *options, tmp_path):
    return rows("whatif", log.save(tmp_path / "log.jsonl"), *options)


def unread(log):
    return sum(each["tokens"]["input"] - each["tokens"]["read"] for each in log.verdicts())


def talked(change=None, chat=None, turns=6, **line):
    log = Log()
    log.talk(turns, chat, change, **line)
    return log


def shuffle(chat, turn):
    chat.tools = dict(list(permutations(sorted(chat.tools.items())))[turn])


def test_remedies_that_only_work_together_are_combined(tmp_path):
    log = talked(lambda chat, turn: (shuffle(chat, turn), tick(chat, turn)))
    lines = whatif(log, tmp_path=tmp_path)
    assert {each["remedy"] for each in lines} == {"sort_tools", "move_to_tail"}
    assert sum(each["saved_tokens"] for each in lines) <= 0
    assert lines[0]["together_saved_tokens"] == pytest.approx(unread(log) - unread(talked()), rel=0.05)


@pytest.mark.parametrize(
    ("remedy", "broken"),
    [("sort_tools", lambda: talked(shuffle)), ("add_marker", lambda: talked(chat=Chat(marked=False)))],
)
def test_other_remedies(tmp_path, remedy, broken):
    best = whatif(broken(), tmp_path=tmp_path)[0]
    assert (best["remedy"], best["replay_error"]) == (remedy, pytest.approx(0, abs=0.02))
    assert best["saved_tokens"] == pytest.approx(unread(broken()) - unread(talked()), rel=0.05)


def test_warming_before_a_fan_out(tmp_path):
    log = Log()
    for number in range(4):
        log.cache = Cache()  # none finds what another wrote
        log.send(Chat().ask(prose(number, 50)), after=0.01)
    best = whatif(log, tmp_path=tmp_path)[0]
    assert (best["remedy"], best["saved_tokens"]) == (
        "warm",
        pytest.approx(sum(each["tokens"]["lost"] for each in log.verdicts()), rel=0.05),
    )


def test_a_long_lifetime_is_advised_only_where_the_pauses_pay_for_it(tmp_path):
    assert whatif(talked(after=600), tmp_path=tmp_path)[0]["saved_usd"] > 0
    assert whatif(talked(turns=12), "--remedy", "lifetime=1h", tmp_path=tmp_path)[0]["saved_usd"] < 0
    assert "would cost more" in run("whatif", tmp_path / "log.jsonl", "--remedy", "lifetime=1h").stdout
    assert "Nothing that was tried would lower this bill" in run("whatif", tmp_path / "log.jsonl").stdout


def test_dropping_markers_that_are_never_read_saves_their_premium(tmp_path):
    log = talked(turns=12, after=90_000)
    step = whatif(log, tmp_path=tmp_path)[0]
    written = sum(each["tokens"]["write"] for each in log.verdicts())
    assert (step["markers"], step["saved_usd"]) == ([], pytest.approx(written * 0.25 * 3e-6, rel=0.01))
    said = " ".join(run("whatif", tmp_path / "log.jsonl").stdout.split())
    assert "Send no cache marker" in said
    assert "Cache writes that nothing reads" in said


def test_too_few_requests_for_a_plan_are_not_called_the_cheapest(tmp_path):
    assert "a plan needs 10 requests" in run("whatif", talked().save(tmp_path / "log.jsonl")).stdout


def test_a_best_effort_cache_gets_a_range(tmp_path):
    log = Log("chat")
    chat = log.talk(3)
    log.send(chat.ask(), usage=(3200, 0, 0))
    log.talk(3, chat, tick)
    best = whatif(log, tmp_path=tmp_path)[0]
    assert 0 < best["saved_tokens_low"] < best["saved_tokens"]
    assert "best-effort" in run("whatif", tmp_path / "log.jsonl").stdout


def test_hashes_mode_gives_the_same_saving(store, tmp_path):
    log = clock_log(6)
    run("import", "-", "--content", "hashes", stdin=log.text())
    saved = whatif(log, tmp_path=tmp_path)[0]["saved_tokens"]
    assert rows("whatif")[0]["saved_tokens"] == pytest.approx(saved, rel=0.02)


def test_a_mistyped_section_is_an_error(tmp_path):
    path = clock_log().save(tmp_path / "log.jsonl")
    assert "Is it 'system > Environment'?" in run("whatif", path, "--remedy", "hold=Enviroment", status=2).stderr

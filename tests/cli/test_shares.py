"""Each finding is charged its own share of its turn's loss, wherever a loss is told."""

from dataclasses import replace

import pytest

from breakwatch.analysis.causes import Evidence, Loss
from breakwatch.analysis.gate import Gate, Limits, Tally
from breakwatch.core.verdict import Finding, Tokens, Verdict, share_of
from breakwatch.present.finding import charges_of, explanation
from breakwatch.present.style import plain
from tests.support.chat import Chat
from tests.support.log import Log, run, tick

EDIT = Finding(cause="system_changed", pattern="timestamp", section="system > Clock", lost=3000)
MISS = Finding(cause="provider_miss", avoidable=False, lost=9000)
BOTH = Verdict(
    **dict.fromkeys(["conversation", "time", "model", "response_id", "trace_id", "service", "release", "static_hash"]),
    turn=2,
    parent=1,
    provider="openai",
    status="break",
    evidence="reported",
    tokens=Tokens(input=21_000, read=8000, reusable=20_000, lost=12_000),
    lost_usd=2.0,
    findings=(EDIT, MISS),
    provider_reason=None,
    provider_agrees=None,
)


def gate_of(verdict, *ignored, **limits):
    gate = Gate(frozenset(ignored), Limits(**limits))
    gate.count(verdict)
    return gate


def test_dollars_follow_tokens():
    assert [share_of(BOTH, each) for each in ([EDIT], [MISS], [EDIT, MISS])] == [(3000, 0.5), (9000, 1.5), (12_000, 2)]
    assert share_of(replace(BOTH, lost_usd=None), [EDIT]) == (3000, None)


@pytest.mark.parametrize(
    ("ignored", "avoidable", "other"),
    [
        ("race", Tally(1, Loss(3000, 0, 0.5)), Tally(1, Loss(9000, 0, 1.5))),
        ("Clock", Tally(), Tally(1, Loss(9000, 0, 1.5))),
        ("provider_miss", Tally(1, Loss(3000, 0, 0.5)), Tally()),
    ],
)
def test_one_turn_adds_to_both_sums_unless_ignored(ignored, avoidable, other):
    gate = gate_of(BOTH, ignored)
    assert (gate.avoidable, gate.other) == (avoidable, other)


def test_limits_hold_the_avoidable_share_only():
    assert not gate_of(BOTH, tokens=3000, usd=0.5, percent=15).excesses()
    assert len(gate_of(BOTH, tokens=2999, usd=0.49, percent=14.9).excesses()) == 3


def test_each_share_is_told():
    line = charges_of(BOTH, BOTH.findings)
    text = plain(explanation(BOTH, [Evidence(each, None, None) for each in BOTH.findings]))
    for cost in ("3,000 tokens, $0.5", "9,000 tokens, $1.5"):
        assert f"({cost}" in line and f"Its share: {cost}" in text


def test_an_annotation_gives_its_own_causes_share(tmp_path):
    def change(chat, turn):
        tick(chat, turn)
        chat.tools["read"] = f"Reads a file, in version {turn}."

    log = Log()
    log.talk(2, change=change)
    shares = [each["lost"] for each in log.verdicts()[1]["findings"]]
    printed = run("check", log.save(tmp_path / "log.jsonl"), "--format", "github", status=1).stdout
    assert len(shares) == 2 and all(f" {share:,} tokens lost in 1 request" in printed for share in shares)


def test_a_short_prompt_is_told_and_is_no_loss(tmp_path):
    log, chat = Log(), Chat()
    chat.tools.clear()
    chat.sections = {"Role": "You answer questions about the weather, briefly and politely. " * 20}
    log.talk(3, chat)
    path = log.save(tmp_path / "log.jsonl")
    checked = run("check", path, status=0).stdout
    assert "Too short to be cached" in checked and "other loss" not in checked
    run("import", path)
    why = run("why").stdout
    assert "Paid in full each time ·" in why and "hidden behind" not in why and "paid again" not in why

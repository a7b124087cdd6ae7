"""A finding is stored as facts, and gets its words when it is shown."""

import sqlite3
from contextlib import closing

import anthropic
import httpx2
import pytest

from breakwatch import query
from breakwatch.detector import EDITS
from breakwatch.testing import watch
from tests.support.billing import Endpoint, conversation, text
from tests.support.chat import Chat, prose
from tests.support.log import Log, clock_log, rows, run, stored

RULES = text("system", 3000)


def fixes_in(verdicts):
    return {finding["fix"] for verdict in verdicts for finding in verdict["findings"]}


def test_a_stored_finding_gets_the_words_that_its_edit_has_today(store, monkeypatch):
    run("import", "-", stdin=clock_log(3).text())
    assert {fix[:14] for fix in fixes_in(stored())} == {"Move the clock"}
    monkeypatch.setattr(EDITS["move_to_tail"], "words", lambda self, terms, pattern: f"Mend the {pattern}.")
    assert fixes_in(stored()) == fixes_in(rows("show", 2)) == {rows("why")[0]["fix"]} == {"Mend the timestamp."}


def test_every_view_of_a_finding_gives_the_plans_step_and_not_its_own_edit(tmp_path):
    """Alone, each turn asks for its passages to be held still. The plan finds that sending them last is cheaper."""
    calls = [
        call._replace(system=(f"## Rules\n{RULES}\n\n## Passages\n{text(call.at, 1500)}",))
        for number in range(5)
        for call in conversation([RULES], [20] * 6, start=130 * number)
    ]
    (log := tmp_path / "log.jsonl").write_text(Endpoint().log(calls, {"system[0]": "5m", "last": "5m"}))
    run("import", log)
    [step] = rows("whatif")[:1]
    held = [row for row in stored() if row["findings"] and row["findings"][0]["edit"] == "hold"]
    assert step["remedy"] == "send_last"
    [fix] = fixes_in(held)
    assert fix.startswith(step["fix"])
    assert fixes_in(rows("show", held[0]["turn"])) == {fix}
    assert fixes_in(stored()) == fixes_in(query.turns()) == fixes_in(rows("check", log))


def test_a_pause_that_the_steps_lifetime_would_not_outlast_is_not_given_that_step():
    run("import", "-", stdin=Endpoint().log(conversation([RULES], [600] * 14 + [20_000]), {"last": "5m"}))
    *_, usual, longest = (fixes_in([verdict]) for verdict in stored())
    assert usual == {rows("whatif")[0]["fix"]} == {rows("why")[0]["fix"]}
    assert [fix.startswith("The pause outlasts the longest lifetime") for fix in longest] == [True]


def test_a_finding_gets_the_step_that_wins_its_loss_back_by_another_edit():
    """Alone, each request asks for every shop's tools."""
    log = Log()
    for number in range(40):
        tools = {name: prose(name, 60) for name in (f"shop{number * 7 % 12}_ledger", *"abcdefghijklmnopqrst")}
        chat = Chat({"Role": prose("role", 100)}, tools).ask(prose(number, 40))
        log.send(chat, after=[30, 250, 100, 30][number % 4], tags={"workload": "shops"})
    run("import", "-", stdin=log.text())
    step = rows("whatif")[0]
    assert (step["remedy"], stored()[-1]["findings"][0]["edit"]) == ("shared_tools_first", "keep_tools")
    assert [fix.startswith(step["fix"]) for fix in fixes_in(stored()[-1:])] == [True]
    moved = [[row["place"] for row in step["outline"][side] if row["moves"]] for side in ("before", "after")]
    assert moved == [["tools[0]"], ["tools[20]"]]


def test_a_failed_assertion_gives_the_plans_step_too():
    reply = {"id": "m", "type": "message", "role": "assistant", "content": [{"type": "text", "text": "Done."}]}
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, json=reply))
    client = anthropic.Anthropic(api_key="dummy", http_client=httpx2.Client(transport=transport))
    with watch() as watched:
        for number in range(4):
            chat = Chat()
            for turn in range(5):
                chat.sections["Passages"] = prose((number, turn), 1500)
                client.messages.create(**chat.ask(prose(("question", number, turn), 150)).body())
                chat.messages.append("Done.")
    with pytest.raises(AssertionError) as failure:
        watched.assert_no_breaks()
    second = watched.verdicts[1].findings[0]
    assert second.edit == "hold"
    assert "leave it out of the history" in second.fix
    assert "leave it out of the history" in " ".join(str(failure.value).split())


def test_in_hashes_mode_the_terms_hold_no_value_of_a_setting(db):
    log, chat = Log("chat"), Chat(model="gpt-4.1")
    for key in ("customer-ann", "customer-bob"):
        log.send(chat, body=chat.ask().body("chat") | {"prompt_cache_key": key}, usage=(3000, 0, 0))
    run("import", "-", "--content", "hashes", stdin=log.text())
    assert "prompt_cache_key" in stored()[1]["findings"][0]["fix"]
    with closing(sqlite3.connect(db)) as connection:
        [row] = connection.execute("SELECT * FROM findings")
    assert "customer" not in str(row)

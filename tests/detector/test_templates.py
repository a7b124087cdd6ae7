"""Requests are grouped by the text that recurs across payloads, as frameworks' prompts need."""

import json
import random

import pytest

from tests.support.chat import Chat, prose
from tests.support.log import Log, rows, run, stored

PASSAGES = [prose(("passage", number), 500) for number in range(7)]
FORMAT = "\n".join(f"Format rule {number}: put field number {number} on a line of its own." for number in range(5))


def send(log, user, system=None, **extra):
    chat = Chat()
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": user}]
    log.send(chat, body={"model": chat.body("chat")["model"], "messages": messages, **extra}, after=2)


def pipeline(rounds=8):
    """Three short instructions are given the same retrieved passages."""
    log, pick = Log("chat"), random.Random(3)
    for number in range(rounds):
        found, answer = "\n".join(pick.sample(PASSAGES, 3)), prose(("answer", number), 40)
        send(log, f"Sources:\n{found}\n{prose(number, 10)}", "Use nothing but the sources to answer.")
        send(log, f"Tell me if the sources bear out this answer.\n{answer}\n{found}")
        send(log, f"Rate from one to five how well this reads.\n{answer}\n{found}")
    return log


def signatures(order):
    log = Log("chat")
    for number, task in enumerate(order):
        send(log, prose(("input", number), 60), f"{FORMAT}\nYour task is to {task} the input.")
    return log


def groups(verdicts):
    names = {}
    return "".join(names.setdefault(each["workload"], "abcdefgh"[len(names) % 8]) for each in verdicts)


def imported(log, step):
    for start in range(0, len(log.lines), step):
        run("import", "-", stdin="".join(json.dumps(line) + "\n" for line in log.lines[start : start + step]))
    return stored()


@pytest.mark.parametrize("step", [1, 50])
def test_jobs_that_share_retrieved_passages_are_told_apart_from_the_first_round(store, step):
    verdicts = imported(pipeline(6), step)
    assert groups(verdicts) == "abc" * 6
    assert sorted(each["requests"] for each in rows("workloads")) == [6, 6, 6]
    assert not [finding for each in verdicts for finding in each["findings"]]


@pytest.mark.parametrize("order", ["abc" * 5, "aaaaabbbbb"])
def test_jobs_that_share_boilerplate_are_told_apart(order):
    tasks = {"a": "shorten", "b": "translate", "c": "classify"}
    assert groups(signatures(map(tasks.get, order)).verdicts()) == order


def test_a_date_in_a_short_prompt_makes_no_new_workload():
    log = Log("chat")
    for number in range(9):
        send(log, prose(number, 60), f"{FORMAT}\nToday is 2026-11-0{1 + number // 3}.")
    assert groups(log.verdicts()) == "a" * 9


def test_a_transcript_inside_one_message_is_one_workload():
    log = Log("chat")
    for talk in range(3):
        for length in range(1, 6):
            said = "\n".join(prose((talk, each), 80) for each in range(length))
            send(log, f"Turn the last question of this talk into a search.\n{said}\nQuestion {talk} {length}?")
    assert groups(log.verdicts()) == "a" * 15


def test_a_habit_shown_on_one_document_counts_from_the_second_request_on_the_next():
    log = Log("chat")
    for number in range(3):
        for name in ("person", "place", "price"):
            tool = {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
            send(log, prose(("document", number), 1800), "List what the text says.", tools=[tool])
    assert [bool(each["tokens"]["lost"]) for each in log.verdicts()] == [False, False, True, *[False, True, True] * 2]


def test_passages_that_come_again_in_another_order_are_not_told_to_be_sorted():
    log = Log("chat")
    for number, order in enumerate([(0, 1), (2, 3), (4, 5), (6, 0), (3, 2), (5, 1)]):
        send(log, prose(number, 10), "\n".join([prose("rules", 600), *(PASSAGES[each] for each in order)]))
    verdicts = log.verdicts()
    assert (groups(verdicts), [each["findings"] for each in verdicts]) == ("a" * 6, [[]] * 6)

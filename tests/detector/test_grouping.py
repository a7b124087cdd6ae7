"""A job stays one workload in whatever order it sends its requests, and beside whatever other jobs."""

import random

import pytest

from tests.detector.test_templates import groups, imported, send
from tests.support.chat import prose
from tests.support.log import Log

POLICY = prose("policy", 1200)


def graded(tenants, system_of):
    log = Log("chat")
    for number, tenant in enumerate(tenants):
        send(log, prose(("ticket", number), 80), system_of(f"Rubric of tenant {tenant}.\n{prose(tenant, 1000)}"))
    return log


def in_turn(tenants, rounds=4):
    return [*range(tenants)] * rounds


def in_runs(tenants, rounds=4):
    return sorted(in_turn(tenants, rounds))


@pytest.mark.parametrize(
    "tenants",
    [in_turn(8) + in_runs(8), in_turn(3) + in_runs(4), in_runs(3) + in_turn(3)],
    ids=["regrouped", "few tenants and then a new one", "grouped from the start"],
)
def test_a_job_with_a_rubric_for_each_tenant_is_one_workload_in_any_order(tenants):
    log = graded(tenants, lambda rubric: f"Grade the ticket.\n{prose('grading', 300)}\n{rubric}")
    assert set(groups(log.verdicts())) == {"a"}


@pytest.mark.parametrize(
    "system_of",
    [lambda rubric: f"{rubric}\n{prose('grading', 300)}", lambda rubric: f"{prose('grading', 120)}\n{rubric}"],
    ids=["the rubric comes first", "the shared instructions are short"],
)
def test_a_job_that_has_cycled_through_its_tenants_is_not_split_when_it_groups_them(system_of):
    assert set(groups(graded(in_turn(9) + in_runs(9), system_of).verdicts())) == {"a"}


def test_rubrics_that_share_nothing_stay_apart():
    assert groups(graded(in_turn(3) + in_runs(3), str).verdicts()) == "abc" * 4 + "aaaabbbbcccc"


def paragraph(name, sentences=8):
    return " ".join(f"Sentence {number} of the {name} says what is to be done." for number in range(sentences))


QUOTING = {
    "a": lambda n: f"{paragraph('review')}\n{POLICY}",
    "b": lambda n: f"Answer from these notes:\n{prose(('notes', n), 600)}\n{POLICY}",
    "c": lambda n: f"{POLICY}\n{paragraph('ranking')}\n{prose(('hits', n), 600)}",
}


def quoting(order, log=None):
    log = log or Log("chat")
    for name in order:
        send(log, prose(("question", name, len(log.lines)), 30), QUOTING[name](len(log.lines)))
    return log


@pytest.mark.parametrize("order", ["aaaaabbbbbccccc", "abc" * 6, "a" * 20 + "b" + "a" * 9 + "b" + "a" * 9 + "bab"])
@pytest.mark.parametrize("step", [1, 50])
def test_jobs_that_quote_one_policy_are_told_apart(store, order, step):
    assert groups(imported(quoting(order), step)) == order


def test_jobs_that_quote_one_policy_are_told_apart_when_the_older_log_comes_last(store):
    older, newer = quoting("b" * 5), Log("chat")
    newer.now, newer.lines = 100, [*older.lines]
    del quoting("a" * 5, newer).lines[:5]
    imported(newer, 50)
    assert groups(imported(older, 50)) == "aaaaabbbbb"


def test_a_labelled_release_may_put_another_frame_round_the_policy():
    log = quoting("aaaaabbbbb")
    for number, line in enumerate(log.lines):
        line["breakwatch"] = {"release": str(number // 5)}
    assert set(groups(log.verdicts())) == {"a"}


@pytest.mark.parametrize(
    "edited",
    [f"{paragraph('audit', 30)}\n{POLICY}", POLICY, f"{paragraph('audit')}\n{POLICY}\nBe brief, and be kind."],
    ids=["a longer opening", "no opening", "another opening and a last line"],
)
def test_a_job_outlives_an_edit_of_its_opening(edited):
    log = quoting("aaaaa")
    for number in range(5):
        send(log, prose(number, 30), edited)
    assert set(groups(log.verdicts())) == {"a"}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "opening_of",
    [
        lambda chance, n: f"{paragraph(f'tenant {n // 4 % 3}')}\n{prose(('customer', n // 3), 250)}",
        lambda chance, n: "\n".join(prose(("passage", drawn), 150) for drawn in chance.sample(range(12), 3)),
    ],
    ids=["tenants whose customers come in bursts", "retrieved passages"],
)
def test_text_that_recurs_before_the_policy_is_no_frame(opening_of, seed):
    log, chance = Log("chat"), random.Random(seed)
    for number in range(30):
        send(log, prose(number, 30), f"{opening_of(chance, number + seed)}\n{POLICY}")
    assert set(groups(log.verdicts())) == {"a"}

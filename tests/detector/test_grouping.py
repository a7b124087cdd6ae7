"""A job stays one workload in whatever order it sends its requests, and beside whatever other jobs."""

import pytest

from tests.detector.test_templates import groups, send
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

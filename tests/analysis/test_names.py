"""A workload is named by what sets it apart."""

import pytest

from breakwatch.analysis.workloads import Naming, distinct_names
from tests.support.chat import Chat, prose
from tests.support.log import Log, rows, run

GIVEN = "Given the fields `question`, produce the fields "


@pytest.mark.parametrize(
    ("sentences", "models", "names"),
    [
        ([["Be exact", "Sort tickets"], ["Be exact", "Grade essays"]], "mm", ["Sort tickets", "Grade essays"]),
        ([[GIVEN + "`plan`"], [GIVEN + "`answer`"]], "mm", ["…the fields `plan`", "…the fields `answer`"]),
        ([["Be exact"], ["Be exact"]], "mn", ["Be exact (m)", "Be exact (n)"]),
        ([["Be exact"], ["Be exact"]], "mm", ["Be exact (w0)", "Be exact (w1)"]),
    ],
)
def test_names_differ(sentences, models, names):
    traits = {f"w{at}": Naming(each, [], [models[at]]) for at, each in enumerate(sentences)}
    assert list(distinct_names(traits).values()) == names


def test_a_name_does_not_depend_on_the_scope():
    log = Log()
    for seed, job in enumerate(["Sort the tickets by topic", "Grade the essays by merit"]):
        chat = Chat(tools={f"tool{seed}": prose(job, 60)}, messages=[prose(seed), "Noted."])
        chat.sections = {"Role": f"Follow the house rules exactly.\n{job}.\n{prose(seed + 50)}"}
        log.talk(2, chat, conversation=job)
    run("import", "-", stdin=log.text())
    names = {each["workload"]: each["name"] for each in rows("workloads")}
    assert sorted(names.values()) == ["Grade the essays by merit", "Sort the tickets by topic"]
    assert {each: rows("workloads", each)[0]["name"] for each in names} == names

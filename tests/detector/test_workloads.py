"""Loss between requests that have no parent, and silence where there is none."""

import json
import random

import pytest

from tests.support.chat import CLAUDE, DIALECTS, MARK, Chat, prose
from tests.support.jobs import RUBRIC, add, broken_grader, job, mended_grader, payload, read_by_provider, request_of
from tests.support.log import Log, blame, statuses, tick


def causes(verdicts):
    return {finding["cause"] for each in verdicts for finding in each["findings"]}


def workloads(verdicts):
    return [each["workload"] for each in verdicts]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_rubric_behind_its_payload_loses_what_the_mended_job_reads(dialect):
    verdicts, mended = broken_grader(dialect).verdicts(), mended_grader(dialect)
    assert statuses(verdicts) == ["cold"] * 2 + ["break"] * 6
    assert verdicts[-1]["tokens"]["lost"] == pytest.approx(read_by_provider(mended) / 7, rel=0.05)
    assert len(set(workloads(verdicts))) == 1
    finding = verdicts[-1]["findings"][0]
    assert (finding["cause"], finding["before"][:8], finding["after"][:8]) == ("out_of_order", "Essay 6:", "Essay 7:")
    assert "fixed tokens lie behind text that varies" in finding["fix"]
    assert "may change its answers" in finding["fix"]
    assert ("marker" in finding["fix"]) == (dialect not in ("chat", "responses", "azure", "gemini"))
    assert statuses(mended.verdicts()) == ["cold"] + ["hit"] * 7


def test_a_clock_in_a_user_template():
    verdicts = job(lambda n: [f"It is 2026-11-03 09:{n:02}:00.\n{RUBRIC}", payload(n)], "chat").verdicts()
    assert blame(verdicts[-1])[0][:2] == ("out_of_order", "timestamp")


@pytest.mark.parametrize(("marked", "cause"), [(None, "no_marker"), (1, "marker_misplaced")])
def test_fixed_text_that_comes_first_and_has_no_marker_of_its_own(marked, cause):
    verdicts = job(lambda n: [RUBRIC, payload(n)], marked=marked).verdicts()
    assert causes(verdicts) == {cause}
    assert verdicts[-1]["tokens"]["lost"] == pytest.approx(len(RUBRIC) / 4, rel=0.05)


def test_a_template_with_no_line_or_sentence_ends():
    schema = json.dumps({f"field_{n}": prose(n, 10)[:-1] for n in range(150)}, separators=(",", ":"))
    verdicts = job(lambda n: [json.dumps({"row": prose(("row", n), 10 * n + 10)})[:-1] + schema], "chat").verdicts()
    assert verdicts[-1]["tokens"]["lost"] == pytest.approx(len(schema) / 4, rel=0.1)


def test_a_clock_in_the_system_text_under_a_lone_tail_marker():
    log = Log()
    for number in range(4):
        tick(chat := Chat(marked=False).ask(payload(number)), number)
        log.send(chat, body={**chat.body(), "cache_control": MARK})
    assert blame(log.verdicts()[-1])[0] == ("system_changed", "timestamp", "system > Environment")


def test_a_cache_key_for_each_call():
    log = Log("chat")
    for number in range(6):
        add(log, [RUBRIC, payload(number)], prompt_cache_key=f"k{number}", line={"usage": (2600, 0, 0)})
    [finding] = log.verdicts()[-1]["findings"]
    assert (finding["section"], finding["avoidable"]) == ("prompt_cache_key", True)


def test_calls_further_apart_than_the_lifetime():
    assert causes(mended_grader(line={"after": 420}).verdicts()) == {"expired"}


def test_a_swap_to_a_model_with_a_higher_minimum_names_both():
    log = mended_grader(count=4)
    mended_grader(count=3, log=log, model="claude-haiku-4-5", line={"usage": (2600, 0, 0)})
    [finding] = log.verdicts()[-1]["findings"]
    assert finding["cause"] == "below_minimum"
    assert all(name in finding["fix"] for name in ("claude-sonnet-4-6", "claude-haiku-4-5"))


def _retrieved(number):
    return [prose(("chunk", each), 400) for each in random.Random(number).sample(range(25), 4)]


@pytest.mark.parametrize("dialect", ["anthropic", "chat", "gemini"])
@pytest.mark.parametrize(
    ("texts_of", "marked"),
    [
        pytest.param(lambda n: [RUBRIC, *_retrieved(n), payload(n, 20)], 0, id="chunks that recur by chance"),
        pytest.param(lambda n: [RUBRIC, payload(n), prose("reminder", 80)], 0, id="a short reminder"),
        pytest.param(lambda n: [payload(n, 2000), prose("footer", 100)], None, id="a shared footer"),
        pytest.param(lambda n: [RUBRIC, prose(("tenant", n % 3), 300), payload(n)], 0, id="a tenant's block"),
        pytest.param(lambda n: [payload(n, 2000)], None, id="nothing in common"),
    ],
)
def test_healthy_look_alikes(dialect, texts_of, marked):
    assert causes(job(texts_of, dialect, 16, marked=marked).verdicts()) == set()


def test_jobs_that_share_a_system_prompt_are_told_apart():
    log = Log()
    for number in range(12):
        add(log, [RUBRIC if number % 2 else prose("titles", 1500), payload(number)], marked=0)
    found = workloads(log.verdicts())
    assert [len(set(found[start::2])) for start in (4, 5)] == [1, 1]
    assert found[-1] != found[-2]


def test_a_workload_outlives_a_release_that_reorders_and_edits_its_template():
    log = broken_grader(count=4)
    edited = RUBRIC.replace("Grade the essay", "Mark the essay") + "\nBe brief."
    job(lambda n: [edited, payload(n)], count=4, log=log, marked=0)
    verdicts = log.verdicts()
    assert len(set(workloads(verdicts))) == 1
    assert statuses(verdicts[4:]) == ["cold", "hit", "hit", "hit"]


def test_later_turns_belong_to_their_conversations_workload():
    log = mended_grader(count=1)
    log.talk(3)
    grader, *turns = workloads(log.verdicts())
    assert len(set(turns)) == 1
    assert grader not in turns


def test_a_tag_decides_the_workload():
    log = Log()
    for number in range(4):
        chat, body = request_of("anthropic", [RUBRIC, payload(number)], marked=0)
        log.send(chat, body=body, tags={"workload": f"job {number % 2}"})
    first, second, third, fourth = workloads(log.verdicts())
    assert first == third != second == fourth


def in_system(log, system, question, *, is_marked=True, **line):
    block = {"type": "text", "text": system, **({"cache_control": MARK} if is_marked else {})}
    body = {"model": CLAUDE, "system": [block], "messages": [{"role": "user", "content": question}]}
    log.send(Chat(), body=body, **line)


def test_a_call_site_that_forgot_its_marker():
    log = Log()
    for number in range(6):
        in_system(log, RUBRIC, payload(number), is_marked=number % 2 == 0)
    assert (statuses(log.verdicts())[2:], causes(log.verdicts())) == (["hit", "uncached"] * 2, {"no_marker"})


@pytest.mark.parametrize(("drawn", "pool"), [(4, 10), (3, 6), (2, 4)])
def test_chunks_from_a_small_pool_are_not_fixed_text(drawn, pool):
    log, chance = Log(), random.Random(pool)
    for number in range(60):
        chunks = [prose(("chunk", each), 800) for each in chance.sample(range(pool), drawn)]
        in_system(log, RUBRIC, "\n\n".join([*chunks, payload(number, 20)]))
    assert causes(log.verdicts()) == set()


def test_instructions_behind_chunks_from_a_small_pool_are_found_after_a_longer_run():
    verdicts = job(
        lambda n: [*random.Random(n).sample([prose(each) for each in range(8)], 3), payload(n, 20), RUBRIC], "chat", 24
    ).verdicts()
    assert causes(verdicts[16:]) == {"out_of_order"}


def test_one_edit_of_the_system_text_is_no_fault():
    log = Log()
    for number in range(8):
        in_system(log, RUBRIC.replace("Grade", "Mark") if number > 3 else RUBRIC, payload(number))
    assert statuses(log.verdicts()) == ["cold", "hit", "hit", "hit"] * 2


def test_requests_that_start_at_the_same_moment_race():
    log = Log()
    for number in range(4):
        in_system(log, RUBRIC, payload(number), after=0, first_byte=None, usage=(2480, 0, 2170))
    assert causes(log.verdicts()) == {"race"}


def test_a_prompt_that_falls_back_to_another_api_is_not_taken_for_an_edit():
    log, fallback = Log(), Log("responses")
    for number in range(3):
        chat = Chat().ask(payload(number))
        tick(chat, number)
        log.send(chat)
    fallback.now = log.now
    fallback.talk(1)
    log.lines += fallback.lines
    assert log.verdicts()[-1]["findings"] == []

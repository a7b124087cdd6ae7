"""Other programs' formats change often. No member of the wrong shape may end a reading."""

import json
import random

import pytest

from tests.sources.test_gateways import bedrock, claude_tap, claude_trace, litellm
from tests.sources.test_traces import flattened, langfuse, openinference
from tests.support.chat import Chat
from tests.support.log import Log, run
from tests.support.spans import traced
from tests.support.transcripts import claude_rows, codex_rows, gemini_rows

WRITERS = {
    "claude": ("anthropic", claude_rows),
    "codex": ("responses", codex_rows),
    "gemini": ("gemini", gemini_rows),
    "genai": ("anthropic", lambda log: [traced(log)]),
    "openinference": ("anthropic", lambda log: [traced(log, openinference)]),
    "flattened": ("chat", lambda log: [traced(log, flattened)]),
    "langfuse": ("chat", lambda log: [traced(log, langfuse)]),
    **{
        each.__name__: ("anthropic", lambda log, row_of=each: list(map(row_of, log.lines)))
        for each in (litellm, claude_tap, claude_trace)
    },
    "bedrock": ("converse", lambda log: list(map(bedrock, log.lines))),
}
ODD = [None, True, -1, 1e300, 10**30, "", "\ud800\0", [], [[]], {}, {"a": {}}]


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


@pytest.mark.parametrize("name", WRITERS)
def test_odd_members_never_crash(name, tmp_path):
    dialect, rows_of = WRITERS[name]
    log, chance = Log(dialect), random.Random(name)
    log.talk(2, Chat(sections={"Role": "Be brief."}, tools={"read": "Reads."}))
    for number in range(40):
        written = json.loads(json.dumps(rows_of(log)))
        for owner, key in chance.sample(list(places_in(written)), 4):
            owner[key] = chance.choice(ODD)
        (tmp_path / f"{number}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in written))
    done = run("import", tmp_path, status=None)
    assert (done.exit_code in (0, 2), "added" in done.stdout) == (True, True)

"""Unmodified framework programs under `breakwatch run`. Each runs where its framework is installed."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.chat import Chat
from tests.support.hosts import billed, figures
from tests.support.log import CLOCK, COMMAND, blame, statuses, stored, tick

PROGRAMS = [
    ("pydantic_ai", "anthropic:claude-sonnet-4-6"),
    ("pydantic_ai", "openai:gpt-4.1"),
    ("langchain", "anthropic:claude-sonnet-4-6"),
    ("agents", "gpt-4.1"),
    ("litellm", "anthropic/claude-sonnet-4-6"),
    ("litellm", "openai/gpt-4.1"),
]


@pytest.mark.parametrize(("framework", "model"), PROGRAMS)
def test_quiet_while_healthy_and_right_about_a_clock(provider, framework, model):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"needs {framework}")
    chat, systems = Chat(), []
    for clock in (0, 0, 0, 1):
        tick(chat, clock)
        systems.append(chat.system)
    environment = os.environ | {
        **dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY"], "dummy"),
        **dict.fromkeys(["ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"], provider.url),
        "OPENAI_BASE_URL": f"{provider.url}/v1",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        "LANGSMITH_TRACING": "false",
    }
    program = Path(__file__).parent / "programs" / f"on_{framework}.py"
    command = [*COMMAND, "run", "--", sys.executable, program, model, *systems]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"This is answer number {number}." for number in (1, 2, 3, 4)], done.stderr
    assert "internal error" not in done.stderr
    verdicts = stored()
    assert (statuses(verdicts), blame(verdicts[-1])) == (["cold", "hit", "hit", "break"], [CLOCK])
    assert figures(verdicts) == billed(provider)
    calls = {
        f"{os.path.relpath(program)}:{n}"
        for n, line in enumerate(program.read_text().splitlines(), 1)
        if "Question" in line or "completion(" in line
    }
    assert {(each["origin"] or "").partition(" in ")[0] for each in verdicts} <= calls

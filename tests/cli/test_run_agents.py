"""`run --proxy` with a coding agent. A script under the agent's name stands in for it."""

import json
import signal
import subprocess

import httpx2
import pytest

from tests.support.log import COMMAND


@pytest.fixture
def under_proxy(tmp_path):
    def start(name, script, *arguments):
        (program := tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        command = [*COMMAND, "run", "--proxy", "--", program, *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=tmp_path)

    return start


def test_codex_is_given_the_proxy_only_with_an_api_key(under_proxy, monkeypatch):
    output, errors = under_proxy("codex", 'echo "$@"', "exec", "hello").communicate()
    assert (output, "not signed in with an API key" in errors) == ("exec hello\n", True)
    monkeypatch.setenv("CODEX_API_KEY", "dummy")
    output, _ = under_proxy("codex", 'echo "$@"; echo "$OPENAI_BASE_URL"', "exec", "hello").communicate()
    arguments, url = output.splitlines()
    assert arguments == f'-c openai_base_url="{url}" exec hello'


def test_settings_that_bypass_the_proxy_are_named_at_the_start(under_proxy, tmp_path):
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude/settings.json").write_text(
        json.dumps({"env": {"ANTHROPIC_BASE_URL": "http://u:secret@127.0.0.1:9"}})
    )
    errors = under_proxy("claude", "echo started >&2").communicate()[1]
    assert errors.index("settings.json sets ANTHROPIC_BASE_URL") < errors.index("started")
    assert "secret" not in errors


def test_the_proxy_outlives_a_session_that_went_to_the_background(under_proxy, provider, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    script = """folder="$HOME/.claude/projects/$(printf %s "$PWD" | tr -c a-zA-Z0-9 -)"; mkdir -p "$folder"; sleep 0.1
        echo '{"type":"continued-in"}' > "$folder/a.jsonl"; echo "$ANTHROPIC_BASE_URL" """
    running = under_proxy("claude", script)
    try:
        url = running.stdout.readline().strip()
        assert any("goes on in the background" in line for line in running.stderr)
        assert httpx2.get(f"{url}/v1/models").status_code == 200
    finally:
        running.send_signal(signal.SIGINT)
        errors = running.communicate()[1]
    assert ("claude --resume" in errors, running.returncode) == (True, 0)

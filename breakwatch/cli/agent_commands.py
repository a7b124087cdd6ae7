"""What `run --proxy` must do for a coding agent, beyond setting the base-URL variables."""

import json
import os
import time
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from breakwatch.cli import common
from breakwatch.core.words import visible
from breakwatch.providers import obj, string

_CLAUDE_BYPASSES = "ANTHROPIC_BASE_URL", "CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY"
_MANAGED_SETTINGS = Path("/etc/claude-code/managed-settings.json")
_TAIL_BYTES = 2**16
_INSTEAD = "`breakwatch scan --follow` needs no proxy."
_IN_BACKGROUND = (
    "breakwatch: the session goes on in the background, and sends through this proxy. So the proxy stays until Ctrl-C."
)
_PROXY_GONE = "breakwatch: the proxy has stopped. If that session still runs, stop it and use `claude --resume`."


def _home(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default)


def _settings_in(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):  # the agent itself will say what is wrong with it
        text = path.read_text(encoding="utf-8-sig")
        return obj(tomllib.loads(text) if path.suffix == ".toml" else json.loads(text))
    return {}


def _warn(reason: str) -> None:
    click.echo(visible(f"breakwatch: {reason}, so its requests will not pass the proxy. {_INSTEAD}"), err=True)


class AgentCommand:
    def __init__(self, command: Sequence[str]) -> None:
        self._command, self._name, self._started = command, Path(command[0]).stem, time.time()
        self.ignores_aliases = self._name in ("claude", "codex", "gemini", "opencode")  # of the base-URL variables
        self._codex = _home("CODEX_HOME", ".codex")
        self._claude = _home("CLAUDE_CONFIG_DIR", ".claude")

    def own_upstream(self, variable: str) -> str | None:
        """The address that its configuration gives in place of this variable."""
        if (self._name, variable) != ("codex", "OPENAI_BASE_URL"):
            return None
        return string(_settings_in(self._codex / "config.toml").get("openai_base_url")) or None

    def through(self, openai_url: str) -> list[str]:
        """The command to run. Warns if the agent will go round the proxy."""
        if reason := self._bypass():
            _warn(reason)
        elif self._name == "codex":
            return [self._command[0], "-c", f'openai_base_url="{openai_url}"', *self._command[1:]]
        return list(self._command)

    def _bypass(self) -> str | None:
        if self._name == "claude":
            return next(self._claude_bypasses(), None)
        return self._codex_bypass() if self._name == "codex" else None

    def _claude_bypasses(self) -> Iterator[str]:
        """Its settings overrule the environment."""
        project = Path(".claude")
        for path in (
            _MANAGED_SETTINGS,
            project / "settings.local.json",
            project / "settings.json",
            self._claude / "settings.json",
        ):
            variables = obj(_settings_in(path).get("env"))
            yield from (
                f"{path} sets {name} for Claude Code"
                for name in _CLAUDE_BYPASSES
                if variables.get(name) not in (None, "", "0")
            )
        yield from (
            f"{name} is set for Claude Code"
            for name in _CLAUDE_BYPASSES[1:]
            if os.environ.get(name, "0") not in ("", "0")
        )

    def _codex_bypass(self) -> str | None:
        if _settings_in(path := self._codex / "config.toml").get("model_provider", "openai") != "openai":
            return f"{path} gives Codex a model_provider with an address of its own"
        # A ChatGPT sign-in is for another host, and its token must not be relayed to the API's.
        has_key = os.environ.get("CODEX_API_KEY") and "exec" in self._command
        signed_in = _settings_in(self._codex / "auth.json")
        if has_key or (signed_in.get("OPENAI_API_KEY") and not signed_in.get("tokens")):
            return None
        return "Codex is not signed in with an API key"

    def wait_for_background(self) -> None:
        """After /background, Claude Code's session outlives the command."""
        if self._name == "claude" and self._went_to_background():
            with common.stop_signal() as stop:
                click.echo(_IN_BACKGROUND, err=True)
                while not stop.wait(0.2):
                    pass
            click.echo(_PROXY_GONE, err=True)

    def _went_to_background(self) -> bool:
        project = "".join(each if each.isascii() and each.isalnum() else "-" for each in str(Path.cwd()))
        for path in (self._claude / "projects" / project).glob("*.jsonl"):
            with suppress(OSError), path.open("rb") as file:
                status = os.fstat(file.fileno())
                file.seek(max(0, status.st_size - _TAIL_BYTES))
                if (
                    status.st_mtime >= self._started
                    and b'"type":"continued-in"' in file.read().rpartition(b'"type":"assistant"')[2]
                ):
                    return True
        return False

"""Where coding agents keep their transcripts."""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from breakwatch.sources.files.agents import opencode


class Folder(NamedTuple):
    agent: str
    path: Path
    patterns: tuple[str, ...]


class Found(NamedTuple):
    """A transcript, as it was at one moment."""

    agent: str
    size: int
    changed_at: float

    @property
    def version(self) -> str:
        return f"{self.size} {self.changed_at!r}"


def agent_folders() -> list[Folder]:
    def folder(variable: str, default: str) -> Path:
        return Path(os.environ.get(variable) or Path.home() / default).expanduser()

    codex = folder("CODEX_HOME", ".codex")
    data = folder("XDG_DATA_HOME", ".local/share") / "opencode"
    database = data / (os.environ.get("OPENCODE_DB") or opencode.FILE_NAME)  # which may be a whole path
    return [
        Folder("claude-code", folder("CLAUDE_CONFIG_DIR", ".claude") / "projects", ("*/**/*.jsonl*",)),
        Folder("codex", codex, ("sessions/**/rollout-*.jsonl*", "archived_sessions/**/rollout-*.jsonl*")),
        Folder("gemini-cli", folder("GEMINI_CLI_HOME", "") / ".gemini/tmp", ("*/chats/**/*.json*",)),
        Folder("opencode", database.parent, (glob.escape(database.name),)),
    ]


def transcripts_in(folder: Folder) -> Iterator[tuple[str, Found]]:
    for path in (path for pattern in folder.patterns for path in folder.path.glob(pattern)):
        if folder.agent == "opencode" or path.name.endswith((".jsonl", ".jsonl.record", ".jsonl.zst", ".json")):
            with suppress(OSError):  # it has just been removed
                log = opencode.log_of(path)
                parts = [path.stat(), *([log.stat()] if folder.agent == "opencode" and log.exists() else [])]
                size, changed_at = sum(each.st_size for each in parts), max(each.st_mtime for each in parts)
                yield str(path), Found(folder.agent, size, changed_at)

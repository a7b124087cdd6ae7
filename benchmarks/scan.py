"""`breakwatch scan` on Claude Code transcripts: sessions of 200 calls, each adding a 4 KB tool result.

If `ccusage` from npm is on the PATH, it reads the same folder.
"""

import hashlib
import json
import resource
import shutil
import subprocess
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.measuring import Figure, apart, children_cpu, seconds
from benchmarks.store import command
from benchmarks.traffic import MODEL, Agent, Json

_CALLS = 200
_SIZES = ("100 MB", 100, 150), ("1 GB", 1000, 200)  # each with the most memory, in MB


def _hash_of(value: object) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return hashlib.sha256(text.encode()).hexdigest()


def _session(number: int) -> Iterator[Json]:
    agent, session = Agent(result_bytes=4000), f"session-{number:06}"
    shape = {"system": [{"type": "text", "text": agent.system}], "tools": agent.tools}
    common = {"sessionId": session, "cwd": "/home/shop", "version": "2.1.358"}
    messages, kept = [{"role": "user", "content": [{"type": "text", "text": agent.opening}]}], 0
    yield {"type": "api-request-shape", "shapeHash": _hash_of(shape), "shape": shape}
    for call in range(_CALLS):
        moment = datetime.fromtimestamp(1.79e9 + (number * _CALLS + call) * 9, UTC)
        row = {**common, "timestamp": f"{moment:%Y-%m-%dT%H:%M:%S}.000Z"}
        place = {"parentUuid": f"a{call - 1}" if call else None, "uuid": f"u{call}"}
        yield {**row, **place, "type": "user", "message": messages[-1], "toolUseResult": messages[-1]["content"]}
        paths = ["system", 0], ["messages", len(messages) - 1, "content", 0]
        yield {
            **row,
            "type": "api-request",
            "id": f"r{call}",
            "shapeHash": _hash_of(shape),
            "params": {"model": MODEL, "max_tokens": 1024},
            "base": f"r{call - 1}" if call else None,
            "keep": kept,
            "tail": [_hash_of(each) for each in messages[kept:]],
            "cacheControl": [{"path": path, "value": {"type": "ephemeral"}} for path in paths],
        }
        reply, place = agent.reply(), {"parentUuid": f"u{call}", "uuid": f"a{call}"}
        yield {**row, **place, "type": "assistant", "message": reply, "requestRef": f"r{call}"}
        agent.advance(reply)
        kept, messages = len(messages), [*messages, *agent.messages[-2:]]


def _scan(db: Path) -> tuple[float, float, int]:
    """CPU seconds, the most memory in MB, and the calls added."""
    cpu, added = children_cpu(), sum(each["added"] for each in command("scan", "--db", db))
    return children_cpu() - cpu, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024, added


def _decode_lines(project: Path) -> None:
    for path in project.iterdir():
        with path.open() as file:
            for line in file:
                json.loads(line)


def _ccusage(calls: int) -> float:
    """CPU seconds."""
    cpu = children_cpu()
    report = subprocess.run(["ccusage", "daily", "--offline", "--json"], check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(report)["totals"]["outputTokens"] >= calls
    return children_cpu() - cpu


def run(folder: Path) -> Iterator[Figure]:
    (project := folder / ".claude/projects/shop").mkdir(parents=True)
    size = sessions = 0
    cpus: list[float] = []
    for label, megabytes, most_memory in _SIZES:
        while size < megabytes * 10**6:
            rows = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in _session(sessions))
            size += (project / f"session-{sessions:06}.jsonl").write_text(rows)
            sessions += 1
        cpu, memory, added = apart(_scan, db := folder / f"{megabytes}.db")
        assert added == sessions * _CALLS
        yield Figure(f"{label}, {added:,} calls: CPU", cpu, "{:.0f} s")
        if cpus:
            yield Figure(f"{label}: over {_SIZES[0][0]}", cpu / cpus[0], "{:.1f}x", 11)
        else:
            decoding = seconds(lambda: _decode_lines(project), time.process_time)
            yield Figure(f"{label}: over json.loads of its lines", cpu / decoding, "{:.1f}x", 8)
            if shutil.which("ccusage"):
                yield Figure(f"{label}: over ccusage", cpu / _ccusage(added), "{:.1f}x")
        cpus.append(cpu)
        yield Figure(f"{label}: most memory", memory, "{:.0f} MB", most_memory)
        again = seconds(lambda: command("scan", "--db", db))
        yield Figure(f"{label}: again with nothing new, start-up included", again, "{:.1f} s", 2)

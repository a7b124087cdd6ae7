"""`breakwatch scan` on Claude Code transcripts: sessions of 200 calls, each adding a 4 KB tool result.

Three calls in 100 miss the cache: after a pause, a change to the system text, or the clearing of an old result.
A call has only three rows, which are quick to decode, so this is a bad case for the ratio to decoding them.
If `ccusage` from npm is on the PATH, it reads the same folder.
"""

import hashlib
import json
import resource
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from benchmarks.measuring import Figure, apart, children_cpu, seconds
from benchmarks.store import command, output_of
from benchmarks.traffic import MODEL, Agent, Json

_CALLS = 200
_MISSES = {25: "pause", 55: "system", 85: "pause", 115: "cleared", 145: "pause", 175: "system"}
_RUNS = 3
_SIZES = ("100 MB", 100, 150), ("1 GB", 1000, 200)  # each with the most memory, in MB


def _hash_of(value: object) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return hashlib.sha256(text.encode()).hexdigest()


def session_rows(number: int) -> Iterator[Json]:
    agent, session = Agent(result_bytes=4000), f"session-{number:06}"
    shape = {"system": [{"type": "text", "text": agent.system}], "tools": agent.tools}
    common = {"sessionId": session, "cwd": "/home/shop", "version": "2.1.358"}
    messages, kept = [{"role": "user", "content": [{"type": "text", "text": agent.opening}]}], 0
    now = 1.79e9 + number * 10_000
    for call in range(_CALLS):
        miss = _MISSES.get(call)
        now += 900 if miss == "pause" else 9
        row = {**common, "timestamp": f"{datetime.fromtimestamp(now, UTC):%Y-%m-%dT%H:%M:%S}.000Z"}
        if miss == "system":
            shape["system"] = [{"type": "text", "text": f"{agent.system}\nUpdated {row['timestamp']}"}]
        if miss == "system" or not call:
            yield {"type": "api-request-shape", "shapeHash": (shape_hash := _hash_of(shape)), "shape": shape}
        if miss == "cleared":
            kept = call // 2 * 2
            messages[kept] = {"role": "user", "content": [{**messages[kept]["content"][0], "content": "Cleared"}]}
            yield {"type": "api-request-blob", "hash": _hash_of(messages[kept]), "message": messages[kept]}
        place = {"parentUuid": f"a{call - 1}" if call else None, "uuid": f"u{call}"}
        yield {**row, **place, "type": "user", "message": messages[-1], "toolUseResult": messages[-1]["content"]}
        paths = ["system", 0], ["messages", len(messages) - 1, "content", 0]
        yield {
            **row,
            "type": "api-request",
            "id": f"r{call}",
            "shapeHash": shape_hash,
            "params": {"model": MODEL, "max_tokens": 1024},
            "base": f"r{call - 1}" if call else None,
            "keep": kept,
            "tail": list(map(_hash_of, messages[kept:])),
            "cacheControl": [{"path": path, "value": {"type": "ephemeral"}} for path in paths],
        }
        agent.shape = "miss" if miss else "healthy"
        reply, place = agent.reply(), {"parentUuid": f"u{call}", "uuid": f"a{call}"}
        yield {**row, **place, "type": "assistant", "message": reply, "requestRef": f"r{call}"}
        agent.advance(reply)
        kept, messages = len(messages), [*messages, *agent.messages[-2:]]


def _cpu_of(child: Callable[[], object]) -> float:
    return seconds(child, children_cpu)


def _scan(db: Path, *options: str) -> tuple[float, float]:
    """Gives the CPU seconds and the most memory in MB that it takes to fill a new store."""
    for path in db.parent.glob(f"{db.name}*"):
        path.unlink()
    cpu = _cpu_of(partial(output_of, "scan", "--db", db, *options))
    return cpu, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024


def _decode_lines(home: Path) -> None:
    for path in home.glob(".claude/projects/**/*.jsonl"):
        with path.open(encoding="utf-8") as file:
            for line in file:
                json.loads(line)


def _ccusage(read: int) -> None:
    """It must find the tokens that `scan` did, or it has not done the same work."""
    report = subprocess.run(["ccusage", "daily", "--offline", "--json"], check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(report)["totals"]["cacheReadTokens"] == read


def measure(home: Path, label: str, most_memory: int) -> Generator[Figure, None, float]:
    """Returns the CPU seconds. The contenders take turns, and each is given its fastest run."""
    db, runs = home / "scanned.db", defaultdict[str, list[float]](list)
    for _ in range(_RUNS):
        runs["parse"].append(seconds(partial(_decode_lines, home), time.process_time))
        runs["json"].append(apart(_scan, db, "--json")[0])
        cpu, memory = apart(_scan, db)
        runs["report"].append(cpu)
        runs["memory"].append(memory)
        bill = command("bill", "--db", db)
        if shutil.which("ccusage"):
            runs["ccusage"].append(_cpu_of(partial(_ccusage, sum(row["read"] for row in bill))))
    best = {name: min(values) for name, values in runs.items()}
    calls = sum(row["requests"] for row in bill)
    yield Figure(f"{label}, {calls:,} calls: CPU, start-up and report included", best["report"], "{:.1f} s")
    yield Figure(f"{label}: over json.loads of its lines", best["report"] / best["parse"], "{:.1f}x", 11)
    yield Figure(f"{label}: the same with --json, which makes no report", best["json"] / best["parse"], "{:.1f}x", 10)
    if "ccusage" in best:
        yield Figure(f"{label}: over ccusage", best["report"] / best["ccusage"], "{:.1f}x")
    yield Figure(f"{label}: most memory", max(runs["memory"]), "{:.0f} MB", most_memory)
    again = seconds(partial(command, "scan", "--db", db))
    yield Figure(f"{label}: again with nothing new, start-up included", again, "{:.1f} s", 2)
    return best["report"]


def run(folder: Path) -> Iterator[Figure]:
    (project := folder / ".claude/projects/shop").mkdir(parents=True)
    size = sessions = 0
    cpus = []
    for label, megabytes, most_memory in _SIZES:
        while size < megabytes * 10**6:
            rows = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in session_rows(sessions))
            size += (project / f"session-{sessions:06}.jsonl").write_text(rows)
            sessions += 1
        cpus.append((yield from measure(folder, label, most_memory)))
    yield Figure("Ten times the transcripts", cpus[1] / cpus[0], "{:.1f}x", 11)

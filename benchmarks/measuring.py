import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
SPAWN = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    form: str = "{:.2f}x"
    at_most: float | None = None
    at_least: float | None = None

    def __str__(self) -> str:
        target = ""
        if self.at_most is not None:
            target = f"at most {self.form.format(self.at_most)}" + ("  MISSED" if self.value > self.at_most else "")
        if self.at_least is not None:
            target = f"at least {self.form.format(self.at_least)}" + ("  MISSED" if self.value < self.at_least else "")
        return f"{self.name:66}{self.form.format(self.value):>12}   {target}".rstrip()


def apart(function: Callable[..., T], *arguments: Any) -> T:
    """In a fresh process, so that one contender's imports and patches do not reach another."""
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *arguments).result()


def seconds(function: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    function()
    return clock() - start


def other_threads_cpu() -> float:
    return time.process_time() - time.thread_time()


@cache
def own_sidecar() -> Any:
    """Its `psutil.Process`, if it has stored a turn. It is nobody's child, so its command, folder and age tell it."""
    import psutil  # the tests borrow from the benchmarks, and do not install it

    host = psutil.Process()
    for process in psutil.process_iter(["cmdline", "cwd", "create_time"]):
        is_sidecar = "breakwatch.runtime.sidecar" in " ".join(process.info["cmdline"] or ())
        if is_sidecar and process.info["cwd"] == host.cwd() and process.info["create_time"] > host.create_time():
            return process
    return None


def sidecar_cpu() -> float:
    """From Linux's CPU clock for another process, since psutil counts in hundredths of a second."""
    sidecar = own_sidecar()
    return time.clock_gettime(~sidecar.pid << 3 | 2) if sidecar else 0


def background_cpu() -> float:
    """All that recording takes beside the caller's own thread."""
    return other_threads_cpu() + sidecar_cpu()


def children_cpu() -> float:
    return os.times().children_user + os.times().children_system


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[int(share * (len(values) - 1))]

"""Times implementations against each other, each in a subprocess with its own thread pools and peak memory."""

import contextlib
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

Workload = Callable[[], Any]  # The function that is timed. It must block until its result is ready.
WorkloadFactory = Callable[[], Workload]  # Does the untimed setup. It must be picklable.

COOLDOWN_SECONDS = 0.1  # The previous implementation's thread pool busy-waits for a while after its last task.
MIN_ROUND_SECONDS = 0.2  # Long enough that the clock's resolution is negligible.
MAX_WARM_UP_SECONDS = 3  # A longer call is timed without a warm-up.

_workload: Workload  # Set in each subprocess of `compare_timings`.


class Timing(NamedTuple):
    """The measurements of one implementation.

    Attributes:
      first_call_seconds: the duration of the first call, which includes compilation.
      seconds: the duration of a later call, as the median over rounds.
      peak_gigabytes: the peak resident memory of its process.
      result: the return value of the first call.
    """

    first_call_seconds: float
    seconds: float
    peak_gigabytes: float
    result: Any


def compare_timings[Key](
    factories: Mapping[Key, WorkloadFactory], round_count: int = 5, compile_in_parallel: bool = False
) -> dict[Key, Timing]:
    """Times implementations in interleaved rounds, so that drift in the machine's speed affects them equally.

    Args:
      factories: for each implementation, the function that creates its workload in a subprocess.
      round_count: the number of rounds.
      compile_in_parallel: whether the first calls run concurrently. That is faster on many cores, but invalidates
        `first_call_seconds`.

    Returns:
      The timing of each implementation, in the order of `factories`.
    """
    with contextlib.ExitStack() as stack:
        executors = {key: stack.enter_context(_create_executor()) for key in factories}
        setups = [executor.submit(_set_up_workload, factories[key]) for key, executor in executors.items()]
        for setup in setups:
            setup.result()

        first_calls = {}
        for key, executor in executors.items():
            first_calls[key] = executor.submit(_time_first_call)
            if not compile_in_parallel:
                first_calls[key].result()
        first_results = {key: call.result() for key, call in first_calls.items()}

        round_seconds: dict[Key, list[float]] = {key: [] for key in factories}
        for _ in range(round_count):
            for key, executor in executors.items():
                round_seconds[key].append(executor.submit(_time_round).result())

        timings = {}
        for key, executor in executors.items():
            first_call_seconds, result = first_results[key]
            peak_gigabytes = executor.submit(get_peak_gigabytes).result()
            timings[key] = Timing(first_call_seconds, statistics.median(round_seconds[key]), peak_gigabytes, result)
        return timings


def measure_best_seconds[Key](workloads: Mapping[Key, Workload], round_count: int = 3) -> dict[Key, float]:
    """Times workloads in interleaved rounds in this process. It returns each minimum, which excludes compilation."""
    rounds = [{key: measure_seconds(workload) for key, workload in workloads.items()} for _ in range(round_count)]
    return {key: min(seconds[key] for seconds in rounds) for key in workloads}


def measure_seconds(workload: Workload) -> float:
    """Calls `workload` repeatedly for at least `MIN_ROUND_SECONDS`, and returns the mean duration of a call."""
    start_time = time.perf_counter()
    elapsed_seconds = 0.0
    call_count = 0
    while elapsed_seconds < MIN_ROUND_SECONDS:
        workload()
        call_count += 1
        elapsed_seconds = time.perf_counter() - start_time
    return elapsed_seconds / call_count


def run_in_subprocess[Result](function: Callable[..., Result], *args: Any) -> Result:
    """Returns `function(*args)`, computed in a new process."""
    with _create_executor() as executor:
        return executor.submit(function, *args).result()


def get_peak_gigabytes() -> float:
    """Returns the peak resident memory of this process. It needs Linux."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e9


def _create_executor() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _set_up_workload(factory: WorkloadFactory) -> None:
    global _workload
    _workload = factory()


def _time_first_call() -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = _workload()
    return time.perf_counter() - start_time, result


def _time_round() -> float:
    time.sleep(COOLDOWN_SECONDS)
    # A warm-up: after a pause the CPU caches are cold, and a hypervisor may have reclaimed free pages.
    start_time = time.perf_counter()
    _workload()
    warm_up_seconds = time.perf_counter() - start_time
    return warm_up_seconds if warm_up_seconds > MAX_WARM_UP_SECONDS else measure_seconds(_workload)

"""The timing and the exit statuses that the programs share."""

from __future__ import annotations

import sys
from collections.abc import Callable
from statistics import median
from time import perf_counter

from ...peer import EXIT_UNSUPPORTED, Timing, Unsupported
from .problem import WrongResult

WARM_UP_MS = 200
TIMED_MS = 1000
FEWEST_RUNS = 5


def median_ms(call: Callable[[], object]) -> float:
    """`call` must return only when the device has finished."""

    def repeat(fewest: int, total_ms: float) -> list[float]:
        times: list[float] = []
        end = perf_counter() + total_ms / 1e3
        while len(times) < fewest or perf_counter() < end:
            start = perf_counter()
            call()
            times.append((perf_counter() - start) * 1e3)
        return times

    repeat(1, WARM_UP_MS)
    return median(repeat(FEWEST_RUNS, TIMED_MS))


def report(measure: Callable[[], Timing]) -> int:
    """Prints the outcome in the form that `run_program` reads, and returns the exit status."""
    try:
        print(*measure())
    except (Unsupported, WrongResult) as problem:
        print(problem, file=sys.stderr)
        return EXIT_UNSUPPORTED if isinstance(problem, Unsupported) else 1
    return 0

"""Timing in alternating rounds, so that a machine's drifting speed hits all contenders alike."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import median

from .case import QUANTISED, Case
from .ours import Measurement
from .peer import Peer, Unsupported, require_plain
from .peers import QUANTISED_PEERS
from .process import Environment, Failure

OURS = "attnscope"
DEVICE_FIGURES = ["device_ms", "share_of_copy", "share_of_fma"]


@dataclass
class Timings:
    """One contender's median ms in each round, or why it dropped out."""

    rounds_ms: list[float] = field(default_factory=list)
    note: str = ""
    unsupported: str | None = None
    error: str | None = None

    @property
    def problem(self) -> str | None:
        return self.error or self.unsupported

    @contextmanager
    def noting_problems(self) -> Iterator[None]:
        """Keeps one peer's trouble from costing the other results."""
        try:
            yield
        except Unsupported as reason:
            self.unsupported = str(reason)
        except Failure as failure:
            self.error = str(failure)


@dataclass(frozen=True)
class Comparison:
    case: Case
    ours: Timings
    #: Medians over the rounds of those of `DEVICE_FIGURES` that the device gave.
    device_figures: dict[str, float | None]
    peers: dict[str, Timings]


class Contest:
    """The peers, installed and ready to be timed against ours."""

    def __init__(self, peers: Mapping[str, Peer], env: Environment) -> None:
        self._peers = peers
        self._env = env
        self._installs = {name: Timings() for name in peers}
        for name, peer in peers.items():
            with self._installs[name].noting_problems():
                peer.install()

    def compare(self, bench_ours: Callable[[], Measurement], rounds: int) -> Comparison:
        ours = []
        peers = {name: replace(start, rounds_ms=[]) for name, start in self._installs.items()}
        for number in range(1, rounds + 1):
            ours.append(bench_ours())
            case = ours[-1].case
            progress = [f"{OURS} {ours[-1].median_ms:.3f} ms"]
            for name, timings in peers.items():
                if timings.problem is None:
                    with timings.noting_problems():
                        require_plain(case)
                        if case.dtype in QUANTISED and name not in QUANTISED_PEERS:
                            raise Unsupported("it is not run on a quantised cache")
                        ms, timings.note = self._peers[name].measure(case, self._env)
                        timings.rounds_ms.append(ms)
                        progress.append(f"{name} {ms:.3f} ms")
            label = f"{case.case} {case.dtype} {number}/{rounds}"
            print(f"{label}: {', '.join(progress)}", file=sys.stderr)
        figures = {key: _median_of(key, ours) for key in DEVICE_FIGURES}
        return Comparison(case, Timings([each.median_ms for each in ours]), figures, peers)


def _median_of(key: str, rounds: list[Measurement]) -> float | None:
    values: list[float] = [each.line[key] for each in rounds if each.line.get(key) is not None]
    return median(values) if values else None

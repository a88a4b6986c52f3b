"""Timing in alternating rounds, so that a machine's drifting speed hits all contenders alike."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from .case import Case
from .peer import Peer, Unsupported
from .process import Environment, Failure

OURS = "attnscope"


@dataclass
class Timings:
    """One contender's median ms in each round, or why it dropped out."""

    rounds_ms: list[float] = field(default_factory=list)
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

    def compare(self, bench_ours: Callable[[], tuple[Case, float]], rounds: int) -> Comparison:
        ours = Timings()
        peers = {name: replace(start, rounds_ms=[]) for name, start in self._installs.items()}
        for number in range(1, rounds + 1):
            case, ms = bench_ours()
            ours.rounds_ms.append(ms)
            progress = [f"{OURS} {ms:.3f} ms"]
            for name, timings in peers.items():
                if timings.problem is None:
                    with timings.noting_problems():
                        timings.rounds_ms.append(self._peers[name].median_ms(case, self._env))
                        progress.append(f"{name} {timings.rounds_ms[-1]:.3f} ms")
            print(f"{case.case} {number}/{rounds}: {', '.join(progress)}", file=sys.stderr)
        return Comparison(case, ours, peers)

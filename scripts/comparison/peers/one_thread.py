"""attnscope's CPU backend on one thread, as a peer, to show what the other threads add."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import ours
from ..case import Case
from ..peer import Timing
from ..process import Environment

NAME = "one-thread"


@dataclass(frozen=True)
class OneThread:
    binary: Path
    #: Those of the run on all threads, without its case and type.
    flags: Sequence[str]

    def is_installed(self) -> bool:
        return True

    def install(self) -> None:
        """It is the binary that is being timed."""

    def measure(self, case: Case, env: Environment, timeout: float | None = None) -> Timing:
        flags = ["--case", case.case, "--dtype", case.dtype, *self.flags]
        found = ours.bench(self.binary, flags, {**env, "RAYON_NUM_THREADS": "1"}, timeout)
        return Timing(found.median_ms, "attnscope itself on one thread, with the same statistics")

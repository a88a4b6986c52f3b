"""attnscope itself on a matrix kernel, where that is not its default."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import ours
from ..case import Case
from ..peer import Timing, Unsupported
from ..process import Environment

NAME = "attnscope-matrix"
#: The first that the adapter has is timed.
KERNELS = ["matrix-8", "matrix-16"]


@dataclass(frozen=True)
class MatrixKernel:
    binary: Path
    #: Those of `bench`, but for the case, its type and the kernel.
    flags: Sequence[str]

    def is_installed(self) -> bool:
        return True

    def install(self) -> None:
        """It is the binary that is being timed."""

    def measure(self, case: Case, env: Environment, timeout: float | None = None) -> Timing:
        if case.operation != "attention" or case.dtype == "f32":
            raise Unsupported("the matrix kernels are timed on attention in f16 and bf16")
        if case.kernel.startswith("matrix"):
            raise Unsupported("a matrix kernel is the default here")
        listed = ours.kernels(self.binary, case.adapter, env)
        kernel = next((kernel for kernel in KERNELS if kernel in listed), None)
        if kernel is None:
            raise Unsupported("the adapter has no matrix kernel")
        flags = ["--case", case.case, "--dtype", case.dtype, "--kernel", kernel, *self.flags]
        try:
            ms = ours.bench(self.binary, flags, env, timeout).median_ms
        except ours.Skipped as reason:
            raise Unsupported(str(reason)) from None
        return Timing(ms, f"--kernel {kernel}, with the same statistics")

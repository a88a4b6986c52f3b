"""PyTorch from this Python, or for the CPU from conda-forge, driven by programs/pytorch.py."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from ..cache import CACHE
from ..case import Case
from ..peer import Timing, Unsupported, run_program
from ..process import SCRIPTS, Environment, run

CPU_PACKAGES = ["pytorch-cpu=2.13", "numpy"]
PREFIX = CACHE / "pytorch-cpu"
#: Its own kernels, and each library that it multiplies with.
HELD_TO_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def _is_in_this_python() -> bool:
    return all(map(find_spec, ["torch", "numpy"]))


@dataclass(frozen=True)
class PyTorch:
    #: "eager" stores the weights, which is PyTorch's only way to entropy, and computes it too.
    route: Literal["fused", "eager"]
    device: Literal["cuda", "cpu"]
    #: "avx2", or None for all that this machine has.
    simd: str | None = None

    def is_installed(self) -> bool:
        return _is_in_this_python() or (self.device == "cpu" and (PREFIX / ".installed").exists())

    def install(self) -> None:
        if _is_in_this_python():
            return
        # The right build for a GPU depends on the machine's CUDA, and is gigabytes.
        if self.device == "cuda" or os.name == "nt":
            raise Unsupported("it needs torch and numpy in the Python that runs this script")
        run([SCRIPTS / "lib/conda-install", PREFIX.name, *CPU_PACKAGES])

    def measure(self, case: Case, env: Environment, timeout: float | None = None) -> Timing:
        path = os.pathsep.join(filter(None, [str(SCRIPTS), env.get("PYTHONPATH")]))
        env = {**env, "PYTHONPATH": path}
        if case.threads:
            env.update(OMP_NUM_THREADS=str(case.threads), MKL_NUM_THREADS=str(case.threads))
        if self.simd:
            env.update(HELD_TO_AVX2)
        python = sys.executable if _is_in_this_python() else PREFIX / "bin/python"
        program = [python, "-m", f"{__package__}.programs.pytorch", self.route, self.device]
        return run_program(program, case, env, timeout)

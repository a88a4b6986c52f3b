"""The PyTorch that this Python already has, if any, driven by programs/pytorch.py."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from ..case import Case
from ..peer import Timing, Unsupported, run_program
from ..process import SCRIPTS, Environment


@dataclass(frozen=True)
class PyTorch:
    #: "eager" stores the weights, which is PyTorch's only way to entropy, and computes it too.
    route: Literal["fused", "eager"]
    device: Literal["cuda", "cpu"]

    def is_installed(self) -> bool:
        return all(map(find_spec, ["torch", "numpy"]))

    def install(self) -> None:
        """Installs nothing: the right build depends on the machine's CUDA, and is gigabytes."""
        if not self.is_installed():
            raise Unsupported("it needs torch and numpy in the Python that runs this script")

    def measure(self, case: Case, env: Environment, timeout: float | None = None) -> Timing:
        path = os.pathsep.join(filter(None, [str(SCRIPTS), env.get("PYTHONPATH")]))
        module = f"{__package__}.programs.pytorch"
        program = [sys.executable, "-m", module, self.route, self.device]
        return run_program(program, case, {**env, "PYTHONPATH": path}, timeout)

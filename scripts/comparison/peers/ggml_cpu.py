"""ggml's CPU kernels, driven by ggml.c.

They are built from the source that Debian keeps, since conda-forge's build has no AVX.
"""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from ..cache import CACHE, digest
from ..case import Case
from ..peer import Timing, Unsupported, run_program
from ..process import SCRIPTS, Environment, run

SOURCE = Path(__file__).with_name("ggml.c")
PREFIX = CACHE / "ggml-source"
AVX2 = ["NATIVE=OFF", "AVX=ON", "AVX2=ON", "FMA=ON", "F16C=ON", "BMI2=ON", "SSE42=ON"]


@dataclass(frozen=True)
class GgmlOnCpu:
    #: "avx2", or None for all that this machine has.
    simd: str | None

    @property
    def _build(self) -> Path:
        return PREFIX / f"build-{self.simd or 'native'}"

    @property
    def _program(self) -> Path:
        return self._build / f"bench-{digest([SOURCE])}"

    def is_installed(self) -> bool:
        return self._program.exists()

    def install(self) -> None:
        if self.is_installed():
            return
        if not (shutil.which("cmake") and shutil.which("apt-get")):
            raise Unsupported("it is built from Debian's source, which needs cmake and apt-get")
        run([SCRIPTS / "lib/debian-source", PREFIX.name, "trixie-backports", "ggml"])
        print(f"Building ggml in {self._build}: about two CPU-minutes", file=sys.stderr)
        options = ["BUILD_TESTS=OFF", "BUILD_EXAMPLES=OFF", *(AVX2 if self.simd else ["NATIVE=ON"])]
        defines = ["-DCMAKE_BUILD_TYPE=Release", *(f"-DGGML_{option}" for option in options)]
        run(["cmake", "-S", PREFIX, "-B", self._build, *defines], quiet=True)
        run(["cmake", "--build", self._build, "--parallel", os.cpu_count() or 1], quiet=True)
        unfinished, lib = self._program.with_suffix(f".{os.getpid()}"), self._build / "src"
        compiler = shlex.split(os.environ.get("CC") or "cc")
        flags = ["-O2", "-Wall", "-Wextra", "-DON_CPU", f"-I{PREFIX / 'include'}"]
        linking = [f"-L{lib}", f"-Wl,-rpath,{lib}", "-lggml-cpu", "-lggml-base", "-lm"]
        run([*compiler, *flags, SOURCE, "-o", unfinished, *linking], quiet=True)
        unfinished.replace(self._program)

    def measure(self, case: Case, env: Environment, timeout: float | None = None) -> Timing:
        if case.operation == "forward+backward":
            raise Unsupported("its fused attention has no backward pass")
        if case.operation == "softmax" and case.dtype != "f32":
            raise Unsupported("its softmax takes only f32")
        env = {**env, "OMP_NUM_THREADS": str(case.threads)}
        ms, version = run_program([self._program], case, env, timeout)
        return Timing(ms, f"ggml {version}, built for {self.simd or 'this machine'}")

"""ONNX Runtime's WebGPU provider, in a virtual environment, driven by programs/ort.py."""

from __future__ import annotations

import os
import sys

from ..cache import CACHE
from ..case import Case
from ..peer import Timing, Unsupported, require_native_backend, run_program
from ..process import SCRIPTS, Environment, run

PACKAGES = ["onnxruntime==1.32.0", "onnxruntime-ep-webgpu==0.4.0", "onnx==1.24.0"]
OLDEST_PYTHON = (3, 11)
VENV = CACHE / "onnxruntime"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# Written last, so an interrupted install starts again.
STAMP = VENV / ".installed"


def is_installed() -> bool:
    return PYTHON.exists() and STAMP.exists() and STAMP.read_text().split() == PACKAGES


def install() -> None:
    if is_installed():
        return
    if sys.version_info < OLDEST_PYTHON:
        raise Unsupported("it needs Python {}.{} or later".format(*OLDEST_PYTHON))
    print(f"Installing with pip into {VENV}: {' '.join(PACKAGES)}", file=sys.stderr)
    run([sys.executable, "-m", "venv", "--clear", VENV], quiet=True)
    run([PYTHON, "-m", "pip", "install", "--quiet", *PACKAGES], quiet=True)
    STAMP.write_text("\n".join(PACKAGES))


def measure(case: Case, env: Environment, timeout: float | None = None) -> Timing:
    require_native_backend(env)
    env = {**env, "PYTHONPATH": str(SCRIPTS), "ORT_DISABLE_TELEMETRY": "1"}
    if case.software:
        env["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    return run_program([PYTHON, "-m", f"{__package__}.programs.ort"], case, env, timeout)

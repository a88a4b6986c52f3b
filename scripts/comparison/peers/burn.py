"""Burn's wgpu backend, driven by the crate in burn/."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from ..cache import CACHE, digest
from ..case import Case
from ..peer import Timing, Unsupported, require_native_backend, run_program
from ..process import Environment, Failure, run

CRATE = Path(__file__).with_suffix("")
PREFIX = CACHE / "burn"
SUFFIX = ".exe" if os.name == "nt" else ""


def _program() -> Path:
    sources = [*CRATE.glob("Cargo.*"), *CRATE.glob("src/*.rs")]
    return PREFIX / f"bench-{digest(sources)}{SUFFIX}"


def is_installed() -> bool:
    return _program().exists()


def install() -> None:
    if is_installed():
        return
    if not shutil.which("cargo"):
        raise Unsupported("it is built from source, and cargo is not on PATH")
    print(f"Building Burn in {PREFIX}: about ten CPU-minutes the first time", file=sys.stderr)
    program, target = _program(), PREFIX / "target"
    manifest = f"--manifest-path={CRATE / 'Cargo.toml'}"
    run(["cargo", "build", "--quiet", "--release", "--locked", manifest, "--target-dir", target])
    unfinished = program.with_suffix(f".{os.getpid()}")
    shutil.copy(target / f"release/burn-peer{SUFFIX}", unfinished)
    unfinished.replace(program)


def measure(case: Case, env: Environment, timeout: float | None = None) -> Timing:
    require_native_backend(env)
    try:
        return run_program([_program()], case, env, timeout)
    except Failure as failure:
        # Burn allocates on a thread of its own, so its program can't catch this.
        if "can't allocate buffer" in failure.stderr:
            raise Unsupported("a tensor is too large for a buffer on this adapter") from None
        raise

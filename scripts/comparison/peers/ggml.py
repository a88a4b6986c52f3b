"""ggml's Vulkan kernels, from conda-forge's llama.cpp, driven by ggml.c."""

from __future__ import annotations

import hashlib
import os
import shlex
import sys
from functools import cache
from pathlib import Path

from ..case import Case
from ..peer import Unsupported
from ..process import SCRIPTS, Environment, Failure, run

# The "cpu" build includes the Vulkan backend, which needs none of the package's dependencies.
PACKAGE = "llama.cpp=9222=cpu_*"
SOURCE = Path(__file__).with_suffix(".c")
EXIT_UNSUPPORTED = 3


@cache
def _program() -> Path:
    prefix = Path(run([SCRIPTS / "lib/conda-install", "ggml", "--no-deps", PACKAGE]).strip())
    lib = prefix / "lib"
    if not (lib / "libggml-vulkan.so").exists():
        raise Failure(f"the build of llama.cpp in {prefix} has no Vulkan backend")
    program = prefix / f"bench-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]}"
    if not program.exists():
        unfinished = program.with_suffix(f".{os.getpid()}")
        compiler = shlex.split(os.environ.get("CC") or "cc")
        flags = ["-O2", "-Wall", "-Wextra", f"-I{prefix / 'include'}", f"-L{lib}"]
        # The Vulkan loader may come with the driver, and so be found only at run time.
        linking = [f"-Wl,-rpath,{lib}", "-Wl,--allow-shlib-undefined"]
        libraries = ["-lggml-vulkan", "-lggml-base", "-lm"]
        run([*compiler, *flags, SOURCE, "-o", unfinished, *linking, *libraries], quiet=True)
        unfinished.replace(program)
    return program


def install() -> None:
    if not sys.platform.startswith("linux"):
        raise Unsupported("its Vulkan backend is set up on Linux only")
    _program()


def median_ms(case: Case, env: Environment) -> float:
    # Mesa gives an adapter one name under GL and Vulkan, so the name alone can't catch this.
    if env.get("WGPU_BACKEND", "vulkan").lower() not in ("vulkan", "vk"):
        raise Unsupported(f"it runs on Vulkan, and WGPU_BACKEND is {env['WGPU_BACKEND']}")
    env = dict(env)
    if case.software:
        # ggml leaves software devices out unless they are named.
        env.setdefault("GGML_VK_VISIBLE_DEVICES", "0")
    if case.dtype == "f32":
        # Otherwise ggml rounds f32 inputs to f16 on devices that have it.
        for feature in ("F16", "COOPMAT", "COOPMAT2"):
            env[f"GGML_VK_DISABLE_{feature}"] = "1"
    sizes = [case.batch, case.heads, case.kv_heads, case.queries, case.keys, case.head_dim]
    mask = [case.causal, case.window, case.keep_first]
    numbers = [int(value or 0) for value in sizes + mask]
    command = [_program(), case.adapter, case.operation, case.dtype, *numbers]
    try:
        return float(run(command, env, quiet=True))
    except Failure as failure:
        if failure.status == EXIT_UNSUPPORTED:
            raise Unsupported(f"no {case.dtype} {case.operation} kernel for this shape") from None
        raise

"""ggml's Vulkan kernels, from conda-forge's llama.cpp, driven by ggml.c."""

from __future__ import annotations

import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from ..cache import CACHE, digest
from ..case import Case
from ..peer import Timing, Unsupported, require_native_backend, run_program
from ..process import SCRIPTS, Environment, Failure, run

# The "cpu" build includes the Vulkan backend, which needs none of the package's dependencies.
PACKAGE = "llama.cpp=9222=cpu_*"
SOURCES = [Path(__file__).with_name(name) for name in ("ggml.c", "ggml_shaders.c")]
PREFIX = CACHE / "ggml"
#: ggml's types that have as many bits a number, and the same scales for each 32.
STORED_TYPES = {"q8": "q8_0", "q4": "q4_1"}
PATHS = {
    "matrix": "its cooperative-matrix path",
    "scalar": "its scalar path: no shader that it compiled multiplies cooperative matrices",
    "unknown": "a path that could not be observed",
}


def _program() -> Path:
    return PREFIX / f"bench-{digest(SOURCES)}"


def is_installed() -> bool:
    return _program().exists()


def install() -> None:
    if not sys.platform.startswith("linux"):
        raise Unsupported("its Vulkan backend is set up on Linux only")
    run([SCRIPTS / "lib/conda-install", PREFIX.name, "--no-deps", PACKAGE])
    lib = PREFIX / "lib"
    if not (lib / "libggml-vulkan.so").exists():
        raise Failure(f"the build of llama.cpp in {PREFIX} has no Vulkan backend")
    if is_installed():
        return
    unfinished = _program().with_suffix(f".{os.getpid()}")
    compiler = shlex.split(os.environ.get("CC") or "cc")
    flags = ["-O2", "-Wall", "-Wextra", f"-I{PREFIX / 'include'}", f"-L{lib}"]
    # The Vulkan loader may come with the driver, and so be found only at run time.
    linking = [f"-Wl,-rpath,{lib}", "-Wl,--allow-shlib-undefined"]
    libraries = ["-lggml-vulkan", "-lggml-base", "-lm", "-ldl"]
    run([*compiler, *flags, *SOURCES, "-o", unfinished, *linking, *libraries], quiet=True)
    unfinished.replace(_program())


def measure(case: Case, env: Environment, timeout: float | None = None) -> Timing:
    require_native_backend(env)
    env = dict(env)
    if case.software:
        # ggml leaves software devices out unless they are named.
        env.setdefault("GGML_VK_VISIBLE_DEVICES", "0")
    # coopmat2 is NVIDIA's alone, and out of reach of a portable kernel. With the other two, ggml
    # rounds f32 inputs to f16.
    for feature in ["COOPMAT2", *(["F16", "COOPMAT"] if case.dtype == "f32" else [])]:
        env[f"GGML_VK_DISABLE_{feature}"] = "1"
    stored = STORED_TYPES.get(case.dtype)
    ms, note = run_program([_program()], replace(case, dtype=stored or case.dtype), env, timeout)
    if case.operation != "attention" or case.dtype in ("f32", "bf16"):
        return Timing(ms)
    path, _, extension = note.partition(" ")
    storage = f"{stored} keys and values with no append, on " if stored else ""
    return Timing(ms, f"{storage}{PATHS[path]} (matrix extension found: {extension})")

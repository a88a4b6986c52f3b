"""Runs the translator, the compilers and the validator on one shader."""

from __future__ import annotations

import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from . import install
from .spirv import without_layouts

# naga gives every struct and array a layout, which only buffers may have (wgpu's bug 7696).
KNOWN_LAYOUT_ERROR = "VUID-StandaloneSpirv-None-10684"
LINES_OF_AN_ERROR = 8


class Rejected(Exception):
    def __str__(self) -> str:
        lines = self.args[0].strip().splitlines()
        # FXC may give hundreds of warnings first.
        lines = [line for line in lines if "warning X" not in line] or lines
        return "\n".join(f"    {line}" for line in lines[:LINES_OF_AN_ERROR])


def run(*command: str | Path, given: bytes = b"") -> str:
    done = subprocess.run(command, input=given, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    printed = done.stdout.decode(errors="replace")
    if done.returncode:
        raise Rejected(printed or f"exit status {done.returncode}")
    return printed


@contextmanager
def wine_kept_running() -> Iterator[None]:
    """Wine's server stops soon after its last program, and fails one that starts just then."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [install.WINE, "cmd", "/k", "echo ready"], stdin=pipe, stdout=pipe
    ) as shell:
        assert shell.stdout
        if not any(b"ready" in line for line in shell.stdout):
            raise Rejected("Wine did not start")
        try:
            yield
        finally:
            shell.communicate(b"exit\n")


class Compilers:
    def __init__(self) -> None:
        self.translate = install.translate()
        self.spirv_val = install.spirv_val()
        self.libraries = {"fxc": install.fxc(), "dxc": install.dxc()}
        self.compile_exe = install.compile_exe()

    def steps(self, shader: Path, stem: Path) -> Iterator[tuple[str, Callable[[], str]]]:
        """Translates the shader into files at `stem`, and gives the check of each by name."""
        run(self.translate, shader, stem)
        yield "MSL", lambda: "written"
        # The library writes the SPIR-V of a matrix kernel itself.
        for spirv in (Path(f"{stem}.spv"), shader.with_suffix(".spv")):
            if spirv.exists():
                yield "SPIR-V", partial(self.validate, spirv.read_bytes())
        # A sample is named after the first device that needs it, and FXC's comes first.
        for name in ["dxc"] if "dxc-" in shader.stem else self.libraries:
            if (hlsl := Path(f"{stem}.{name}.hlsl")).exists():
                yield name.upper(), partial(self.compile, name, hlsl)

    def compile(self, name: str, hlsl: Path) -> str:
        # Wine's drive Z is the root.
        library = f"Z:{self.libraries[name]}".replace("/", "\\")
        printed = run(install.WINE, self.compile_exe, name, library, f"Z:{hlsl}")
        return f"{float(printed.split()[-1]):.1f} s"

    def validate(self, module: bytes) -> str:
        command: list[str | Path] = [self.spirv_val, "--target-env", "vulkan1.3"]
        try:
            run(*command, given=module)
        except Rejected as error:
            if KNOWN_LAYOUT_ERROR not in str(error):
                raise
            # The validator stops at its first error, so it gets the module again without the cause.
            run(*command, "--skip-block-layout", given=without_layouts(module))
        return "valid"

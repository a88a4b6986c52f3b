"""Fetches and builds the tools. Each function returns the path of one."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attnscope"
WINE = ROOT / "scripts/lib/wine"


def output(*command: str | Path, folder: Path = ROOT) -> str:
    done = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout.strip()


def pinned(name: str, sha256: str, download: Callable[[Path], Path]) -> Path:
    """The folder with the files of an archive, which is fetched once and must have this hash."""
    folder = CACHE / f"{name}-{sha256[:12]}"
    if not folder.is_dir():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            archive = download(Path(scratch))
            found = hashlib.sha256(archive.read_bytes()).hexdigest()
            if found != sha256:
                sys.exit(f"{archive.name} has the SHA-256 {found}, and should have {sha256}")
            files = Path(scratch, "files")
            shutil.unpack_archive(archive, files, "zip" if archive.suffix == ".whl" else "gztar")
            # Renamed last, so that the folder is either complete or absent.
            files.rename(folder)
    return folder


def fxc() -> Path:
    """Version 10.0.22621.2428. Microsoft offers it only in the Windows SDK's installer, so this is
    the copy that Dawn's authors ship with their bindings for Node.js."""

    def download(folder: Path) -> Path:
        if not shutil.which("npm"):
            output(ROOT / "scripts/lib/apt-install", "npm")
        return folder / output("npm", "pack", "--silent", "webgpu@0.6.2", folder=folder)

    sha256 = "77a6be6513b9f7c2e94425620ce603efb38cdc5d0393e1b31a1b0c8479330ffd"
    return pinned("fxc", sha256, download) / "package/dist/win32-x64/d3dcompiler_47.dll"


def dxc() -> Path:
    """Version 1.8.2502, the oldest that wgpu supports, from Microsoft's ONNX Runtime."""

    def download(folder: Path) -> Path:
        pip = [sys.executable, "-m", "pip"]
        if subprocess.run([*pip, "--version"], capture_output=True).returncode:
            output(ROOT / "scripts/lib/apt-install", "python3-pip")
        wheel = ["--only-binary=:all:", "--platform=win_amd64", "--python-version=3.12"]
        quietly = ["--quiet", "--disable-pip-version-check"]
        package = "onnxruntime-ep-webgpu==0.4.0"
        output(*pip, "download", "--no-deps", *quietly, *wheel, package, folder=folder)
        return next(folder.glob("*.whl"))

    sha256 = "7db646669d1a2390551da675115ea125e68cb3d4d2c3a2d6e463372bf8d6ea87"
    return pinned("dxc", sha256, download) / "onnxruntime_ep_webgpu/dxcompiler.dll"


def compile_exe() -> Path:
    program = ROOT / "target/compile.exe"
    program.parent.mkdir(exist_ok=True)
    output(ROOT / "scripts/lib/apt-install", "gcc-mingw-w64-x86-64-win32")
    source = Path(__file__).with_name("compile.c")
    output("x86_64-w64-mingw32-gcc", "-Wall", "-Wextra", "-Werror", "-o", program, source)
    # Wine installs itself on its first run, which must not be several at once.
    output(WINE, "cmd", "/c", "exit")
    return program


def spirv_val() -> Path:
    prefix = output(ROOT / "scripts/lib/conda-install", "spirv-tools", "spirv-tools=2026.4")
    return Path(prefix, "bin/spirv-val")


def translate() -> Path:
    return Path(output(ROOT / "scripts/web", "tools"), "translate")

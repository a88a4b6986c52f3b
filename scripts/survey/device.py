"""Finding the binary, and asking it about its adapter."""

from __future__ import annotations

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from comparison.process import SCRIPTS, Failure, run


@dataclass(frozen=True)
class Device:
    #: Its line of `attnscope devices --json`.
    line: dict[str, Any]
    software: bool
    kernels: list[str]
    #: Why the adapter could not be opened and checked with its matrices, if so.
    matrices_error: str | None


def find_binary() -> Path:
    name = "attnscope.exe" if os.name == "nt" else "attnscope"
    for place in (SCRIPTS / name, shutil.which(name), SCRIPTS.parent / "target/release" / name):
        if place and Path(place).is_file():
            return Path(place)
    raise Failure(f"no {name} beside this script, on PATH or in target/release; give --binary")


def describe(binary: Path, timeout: float) -> Device:
    """The first adapter listed, which is the one that `--backend gpu` uses."""
    command = [binary, "devices", "--json"]
    matrices_error = None
    try:
        output = run(command, quiet=True, timeout=timeout)
    except Failure as failure:
        # A driver that fails on the experimental feature can still run the other kernels.
        matrices_error = str(failure)
        os.environ["ATTNSCOPE_NO_MATRICES"] = "1"
        output = run(command, quiet=True, timeout=timeout)
    try:
        line = json.loads(output.partition("\n")[0])
        if line["backend"] == "cpu":
            raise Failure("there is no usable GPU adapter. `attnscope devices` says why")
        return Device(line, line["software"], line["kernels"], matrices_error)
    except (ValueError, KeyError, TypeError) as error:
        raise Failure(f"cannot read the list of devices ({error!r}): {output.strip()}") from error

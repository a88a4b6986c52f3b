"""Building attnscope, choosing its driver and timing it."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .case import Case
from .process import SCRIPTS, Environment, Failure, run

T = TypeVar("T")


class Skipped(Exception):
    """The case does not fit the device. Reported, but not an error."""


@dataclass(frozen=True)
class Measurement:
    """One line of `attnscope bench --json`: all of it, and the parts that peers are held to."""

    line: dict[str, Any]
    case: Case
    median_ms: float


def build() -> Path:
    """Builds the release binary and returns it, wherever cargo's target folder is."""
    command = ["cargo", "build", "--release", "--locked", "--bin", "attnscope"]
    manifest = f"--manifest-path={SCRIPTS.parent / 'Cargo.toml'}"
    messages = run([*command, manifest, "--message-format=json-render-diagnostics"])
    for line in messages.splitlines():
        if executable := json.loads(line).get("executable"):
            return Path(executable)
    raise Failure("cargo built no attnscope binary")


def driver_environment(binary: Path, *, lavapipe: bool) -> Environment:
    """The environment that with-driver sets up, captured once so that every contender gets it."""
    options = ["--binary", str(binary), *(["--lavapipe"] if lavapipe else [])]
    dump = "import json, os; print(json.dumps(dict(os.environ)))"
    env: Environment = json.loads(
        run([SCRIPTS / "with-driver", *options, sys.executable, "-c", dump])
    )
    return env


def kernels(binary: Path, adapter: str | None, env: Environment) -> list[str]:
    """Those that `attnscope devices` lists for the adapter of this name."""
    devices = map(json.loads, run([binary, "devices", "--json"], env, quiet=True).splitlines())
    return next((device["kernels"] for device in devices if device["name"] == adapter), [])


def bench(
    binary: Path, flags: Sequence[str], env: Environment, timeout: float | None = None
) -> Measurement:
    """Runs the one case that the flags select."""

    def read(line: dict[str, Any]) -> Measurement:
        return Measurement(line, Case.from_report(line), float(line["median_ms"]))

    return _bench(binary, flags, env, timeout, read)


def bench_pair(
    binary: Path, name: str, flags: Sequence[str], env: Environment, timeout: float | None = None
) -> dict[str, Any]:
    """Runs one pair of `bench --serving`, and returns its line."""
    return _bench(binary, ["--serving", name, *flags], env, timeout, dict)


def bench_quantised(binary: Path, name: str, flags: Sequence[str], env: Environment) -> Measurement:
    """Runs a pair of `QUANTISED`, and keeps the time of its step on the quantised cache."""

    def read(line: dict[str, Any]) -> Measurement:
        step = line["subject"]
        return Measurement(step, Case.from_quantised_pair(line), float(step["median_ms"]))

    return _bench(binary, ["--serving", name, *flags], env, None, read)


def _bench(
    binary: Path,
    flags: Sequence[str],
    env: Environment,
    timeout: float | None,
    read: Callable[[dict[str, Any]], T],
) -> T:
    output = run([binary, "bench", "--json", *flags], env, quiet=True, timeout=timeout)
    try:
        line = json.loads(output)
        if line.get("skipped"):
            raise Skipped(line["skipped"])
        return read(line)
    except (ValueError, KeyError, TypeError) as error:
        raise Failure(f"cannot read the report of bench ({error!r}): {output.strip()}") from error

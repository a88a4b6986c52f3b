"""Building attnscope, choosing its driver and timing it."""

from __future__ import annotations

import json
import sys
from dataclasses import fields
from pathlib import Path

from .case import Case
from .process import SCRIPTS, Environment, Failure, run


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


def bench(binary: Path, env: Environment, name: str, dtype: str) -> tuple[Case, float]:
    """Runs one case. Returns its description and the median time in ms."""
    output = run([binary, "bench", "--case", name, "--dtype", dtype, "--json"], env, quiet=True)
    try:
        report = json.loads(output)
        case = Case(**{field.name: report[field.name] for field in fields(Case)})
        return case, float(report["median_ms"])
    except (ValueError, KeyError, TypeError) as error:
        raise Failure(f"cannot read the report of bench ({error!r}): {output.strip()}") from error

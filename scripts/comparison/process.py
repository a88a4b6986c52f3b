"""Running other programs."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent.parent

Environment = Mapping[str, str]


class Failure(Exception):
    """A step went wrong. The message is for the user; `status` is the program's, if one ran."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def run(command: Sequence[object], env: Environment | None = None, *, quiet: bool = False) -> str:
    """Returns the standard output. `quiet` holds standard error back for the failure's message."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if quiet else None,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise Failure(f"cannot run {words[0]}: {error.strerror}") from error
    status = done.returncode
    if status != 0:
        ending = f"exited with status {status}" if status > 0 else f"died of signal {-status}"
        detail = f": {done.stderr.strip()}" if done.stderr else ""
        raise Failure(f"{Path(words[0]).name} {ending}{detail}", status)
    return done.stdout

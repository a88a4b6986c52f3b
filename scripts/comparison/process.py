"""Running other programs."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent.parent

Environment = Mapping[str, str]


class Failure(Exception):
    """A step went wrong. The message is for the user; the rest is the program's, if one ran."""

    def __init__(
        self, message: str, status: int | None = None, stdout: str = "", stderr: str = ""
    ) -> None:
        super().__init__(message)
        self.status = status
        self.stdout = stdout
        self.stderr = stderr


class TimedOut(Failure):
    """The program was ended for taking too long."""


def run(
    command: Sequence[object],
    env: Environment | None = None,
    *,
    quiet: bool = False,
    timeout: float | None = None,
) -> str:
    """Returns the standard output. `quiet` holds standard error back for the failure's message."""
    words = [str(word) for word in command]
    name = Path(words[0]).name
    try:
        child = subprocess.Popen(
            words,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if quiet else None,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise Failure(f"cannot run {words[0]}: {error.strerror}") from error
    try:
        stdout, stderr = child.communicate(timeout=timeout)
    except subprocess.TimeoutExpired as expired:
        raise TimedOut(f"{name} did not finish in {expired.timeout:.0f} s") from None
    finally:
        child.kill()
        # A process stuck inside a GPU driver can outlive the signal, and must not hold us up.
        with suppress(subprocess.TimeoutExpired):
            child.wait(2)
    status = child.returncode
    if status != 0:
        ending = f"exited with status {status}" if status > 0 else f"died of signal {-status}"
        stderr = (stderr or "").strip()
        raise Failure(f"{name} {ending}{': ' if stderr else ''}{stderr}", status, stdout, stderr)
    return stdout

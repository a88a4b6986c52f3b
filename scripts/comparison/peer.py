"""What the comparison asks of a peer, and what the peers' modules share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from .case import Case
from .process import Environment, Failure, run

EXIT_UNSUPPORTED = 3


class Unsupported(Exception):
    """The peer has no kernel for this case or device. Reported, but not an error."""


class Timing(NamedTuple):
    median_ms: float
    #: What a reader of the time should know, such as which path the peer took.
    note: str = ""


class Peer(Protocol):
    """`install` and `measure` may raise `Unsupported` or `Failure`."""

    def is_installed(self) -> bool:
        """Whether `measure` can run as things are. Fetches and builds nothing."""

    def install(self) -> None:
        """Fetches and builds what is missing. Called once, before anything is timed."""

    def measure(self, case: Case, env: Environment, timeout: float | None = None) -> Timing:
        """Checks the peer's output on the case, then times it on the adapter that ran ours."""


def require_plain(case: Case) -> None:
    """Refuses the cases that no peer's program can express."""
    if case.ragged:
        raise Unsupported("peers are run on sequences of equal length only")
    # Only the CPU backend times both passes together.
    if case.operation not in ("attention", "softmax", "forward+backward"):
        raise Unsupported(f"peers are not run on {case.operation} cases")


def require_native_backend(env: Environment) -> None:
    """Mesa gives an adapter one name under GL and Vulkan, so names alone can't catch this."""
    if env.get("WGPU_BACKEND", "").lower() in ("gl", "gles", "opengl"):
        raise Unsupported(f"it does not run on GL, and WGPU_BACKEND is {env['WGPU_BACKEND']}")


def run_program(
    program: Sequence[object], case: Case, env: Environment, timeout: float | None
) -> Timing:
    """Runs a peer's program. All take the same arguments, and end by printing `MS [NOTE]`."""
    sizes = [case.batch, case.heads, case.kv_heads, case.queries, case.keys, case.head_dim]
    mask = [case.causal, case.window, case.keep_first]
    numbers = [int(value or 0) for value in sizes + mask]
    command = [*program, case.adapter, case.operation, case.dtype, *numbers]
    try:
        output = run(command, env, quiet=True, timeout=timeout)
    except Failure as failure:
        if failure.status == EXIT_UNSUPPORTED:
            raise Unsupported(_last_line(failure.stderr)) from None
        raise
    ms, _, note = _last_line(output).partition(" ")
    try:
        return Timing(float(ms), note)
    except ValueError:
        raise Failure(f"expected a time, got: {output.strip()}") from None


def _last_line(text: str) -> str:
    """Drivers print warnings before it."""
    return text.strip().rpartition("\n")[2]

"""What the comparison asks of a peer."""

from typing import Protocol

from .case import Case
from .process import Environment


class Unsupported(Exception):
    """The peer has no kernel for this case or device. Reported, but not an error."""


class Peer(Protocol):
    """A module of `peers`. Either function may raise `Unsupported` or `Failure`."""

    def install(self) -> None:
        """Fetches and builds what is missing. Called once, before anything is timed."""

    def median_ms(self, case: Case, env: Environment) -> float:
        """Checks the peer's output on the case, then times it on the adapter that ran ours."""

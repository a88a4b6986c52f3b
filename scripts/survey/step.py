"""One process's worth of the report, and what came of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

Figures = dict[str, Any]


class Status(str, Enum):
    OK = "ok"
    #: The device or the peer can't run it, which is no fault.
    SKIPPED = "skipped"
    #: The time ran out first.
    LEFT_OUT = "left out"
    FAILED = "failed"
    CRASHED = "crashed"
    HUNG = "hung"

    @property
    def is_fault(self) -> bool:
        return self in (Status.FAILED, Status.CRASHED, Status.HUNG)


class NotYet(Exception):
    """The step needs the result of one that has been left out so far."""


@dataclass
class Step:
    #: What it is about, such as its case, type and kernel.
    subject: dict[str, str]
    #: Takes a time limit in seconds.
    action: Callable[[float], Figures]
    status: Status = Status.LEFT_OUT
    detail: str = "no time was left"
    seconds: float = 0
    figures: Figures = field(default_factory=dict)

    @property
    def name(self) -> str:
        return " ".join(filter(None, self.subject.values()))

    def to_json(self) -> Figures:
        outcome = {"status": self.status.value, "detail": self.detail}
        return {**self.subject, **outcome, "seconds": round(self.seconds, 1), **self.figures}

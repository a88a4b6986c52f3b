"""Runs the steps within a time limit, so that no fault or slow step costs the others their turn."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from time import monotonic

from comparison.ours import Skipped
from comparison.peer import Unsupported
from comparison.process import Failure, TimedOut

from .step import NotYet, Status, Step

#: The share of the budget by which each section must end, until all have had their turn.
SECTION_ENDS = {"validation": 0.35, "cases": 0.6, "serving": 0.72, "tiles": 0.86, "peers": 1.0}
#: A step that takes this share of the budget is taken to have hung.
LONGEST_STEP = 0.2
SHORTEST_STEP_S = 1


def run(sections: Mapping[str, Sequence[Step]], start: float, budget: float) -> Iterator[Step]:
    """Yields each step that it tries. Time left at the end goes to those that were left out."""
    for ends in (SECTION_ENDS, dict.fromkeys(SECTION_ENDS, 1.0)):
        for section, steps in sections.items():
            for step in steps:
                left = start + budget * ends[section] - monotonic()
                if step.status is Status.LEFT_OUT and left > step.seconds + SHORTEST_STEP_S:
                    _attempt(step, left, budget * LONGEST_STEP)
                    progress = f"{section}: {step.name}: {step.status.value}"
                    print(f"{monotonic() - start:3.0f} s  {progress}", file=sys.stderr)
                    yield step


def _attempt(step: Step, left: float, longest: float) -> None:
    start = monotonic()
    try:
        step.figures = step.action(min(left, longest))
        step.status, step.detail = Status.OK, ""
    except NotYet as reason:
        step.detail = str(reason)
    except (Skipped, Unsupported) as reason:
        step.status, step.detail = Status.SKIPPED, str(reason)
    except TimedOut as failure:
        if left >= longest:
            step.status, step.detail = Status.HUNG, f"{failure}; a larger --budget allows longer"
        else:
            step.detail = f"the time ran out after {left:.0f} s"
    except Failure as failure:
        # Signals, panics and Windows exceptions all give other statuses.
        step.status = Status.FAILED if failure.status in (None, 1, 2) else Status.CRASHED
        step.detail = f"{failure}\n{failure.stdout}".strip()
    step.seconds = monotonic() - start

"""The command line."""

from __future__ import annotations

import argparse
import json
import platform
import sys
from datetime import datetime, timezone
from pathlib import Path
from time import monotonic

from comparison.process import Failure

from . import budget, device, markdown
from .plan import Plan
from .step import Figures

# Leaves time to end the last process and write the files within five minutes.
DEFAULT_BUDGET_S = 285
SHORTEST_BUDGET_S = 10


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Validates every kernel on this machine's GPU, times the cases and the "
        "serving pairs, sweeps tile sizes and times the peers that are already installed. Each "
        "step has its own process, so a crash or a hang is reported and the rest still run. It "
        "builds and downloads nothing. "
        "WGPU_BACKEND and WGPU_ADAPTER_NAME choose the adapter.",
        epilog="Exit status: 0 done, 1 a step failed, crashed or hung, 2 bad input or no adapter. "
        "Example: scripts/gpu-report --binary ./attnscope",
    )
    parser.add_argument(
        "--binary",
        type=Path,
        metavar="PATH",
        help="(default: the attnscope beside this script, on PATH or in target/release)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="where to write gpu-report.md and gpu-report.json (default: the current folder)",
    )
    parser.add_argument(
        "--budget",
        type=int,
        default=DEFAULT_BUDGET_S,
        metavar="SECONDS",
        help="stop after this long, and list what was left out; a step that takes "
        f"{budget.LONGEST_STEP:.0%}% of it counts as hung (default: {DEFAULT_BUDGET_S})",
    )
    parser.add_argument(
        "--small",
        action="store_true",
        help="rehearse with small shapes, as is always done on a software driver",
    )
    args = parser.parse_args()
    if args.budget < SHORTEST_BUDGET_S:
        parser.error(f"--budget is {args.budget}, expected at least {SHORTEST_BUDGET_S}")
    if args.binary and not args.binary.is_file():
        parser.error(f"--binary {args.binary} is not a file")
    return args


def _write(folder: Path, report: Figures) -> None:
    texts = {"md": markdown.render(report), "json": json.dumps(report, indent=1) + "\n"}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix, text in texts.items():
            (folder / f"gpu-report.{suffix}").write_text(text, encoding="utf-8")
    except OSError as error:
        raise Failure(f"cannot write the report to {folder}: {error.strerror}") from error


def _survey(args: argparse.Namespace) -> int:
    start = monotonic()
    binary = (args.binary or device.find_binary()).resolve()
    found = device.describe(binary, args.budget * budget.LONGEST_STEP)
    small = args.small or found.software
    plan = Plan(binary, found, small=small)
    heading = {
        "adapter": found.line,
        "machine": platform.platform(),
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "small": small,
        "budget_s": args.budget,
        "matrices_error": found.matrices_error,
        "absent_peers": plan.absent_peers,
    }

    def report() -> Figures:
        sections = {name: [s.to_json() for s in steps] for name, steps in plan.sections.items()}
        return {**heading, "seconds": round(monotonic() - start, 1), **sections}

    print(f"On {found.line['name']}. Writing {args.out / 'gpu-report'}.md, .json", file=sys.stderr)
    # Written after every step, since a bad driver can take the whole machine down.
    _write(args.out, report())
    faulty = found.matrices_error is not None
    for step in budget.run(plan.sections, start, args.budget):
        faulty |= step.status.is_fault
        _write(args.out, report())
    print(markdown.render(report()), end="")
    return int(faulty)


def main() -> int:
    try:
        return _survey(_parse())
    except Failure as failure:
        print(f"gpu-report: {failure}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130

"""The results as a table or as JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from statistics import median

from .rounds import OURS, Comparison, Timings


def _ratios(ours: Timings, peer: Timings) -> list[float]:
    """Times are paired by round, since only neighbours in time saw the same machine."""
    return [theirs / mine for mine, theirs in zip(ours.rounds_ms, peer.rounds_ms)]


def _times(timings: Timings) -> dict[str, object]:
    return {"median_ms": median(timings.rounds_ms), "rounds_ms": timings.rounds_ms}


def _peer_object(ours: Timings, peer: Timings) -> dict[str, object]:
    if peer.error:
        return {"error": peer.error}
    if peer.unsupported:
        return {"unsupported": peer.unsupported}
    return {**_times(peer), "ratio": median(_ratios(ours, peer))}


def json_line(result: Comparison) -> str:
    peers = {name: _peer_object(result.ours, peer) for name, peer in result.peers.items()}
    return json.dumps({**asdict(result.case), **_times(result.ours), "peers": peers})


def _row(result: Comparison) -> list[str]:
    case = result.case
    stats = ",".join(case.stats) or "none"
    row = [case.case, case.kernel, stats, f"{median(result.ours.rounds_ms):.3f}"]
    for peer in result.peers.values():
        if peer.problem:
            row += ["failed" if peer.error else "-", "-"]
        else:
            ratios = _ratios(result.ours, peer)
            spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
            row += [f"{median(peer.rounds_ms):.3f}", f"{median(ratios):.2f} {spread}"]
    return row


def _align(rows: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths))
        )
        for row in rows
    ]


def table(results: Sequence[Comparison]) -> str:
    first = results[0]
    software = " (software: these times say little about a GPU)" if first.case.software else ""
    labels = ["case", "kernel", "stats"]
    header = [*labels, f"{OURS} ms"]
    for name in first.peers:
        header += [f"{name} ms", f"{name} / {OURS}"]
    problems = [
        f"{name}, {result.case.case}: {peer.problem}"
        for result in results
        for name, peer in result.peers.items()
        if peer.problem
    ]
    return "\n".join(
        [
            f"adapter  {first.case.adapter}",
            f"driver   {first.case.driver}{software}",
            f"dtype    {first.case.dtype}",
            f"rounds   {len(first.ours.rounds_ms)}",
            "",
            *_align([header, *map(_row, results)], len(labels)),
            "",
            f"Medians over the rounds, and each ratio's range. Above 1, {OURS} is faster.",
            "Peers compute no statistics.",
            *problems,
        ]
    )

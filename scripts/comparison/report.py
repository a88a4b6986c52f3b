"""The results as a table or as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from statistics import geometric_mean, median
from typing import NamedTuple

from .case import Case
from .rounds import OURS, Comparison, Timings


class SkippedCase(NamedTuple):
    case: str
    dtype: str
    skipped: str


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
    note = {"note": peer.note} if peer.note else {}
    return {**_times(peer), "ratio": median(_ratios(ours, peer)), **note}


def json_lines(results: Sequence[Comparison], skipped: Sequence[SkippedCase]) -> Iterator[str]:
    for result in results:
        ours = {**asdict(result.case), **_times(result.ours), **result.device_figures}
        peers = {name: _peer_object(result.ours, peer) for name, peer in result.peers.items()}
        yield json.dumps({**ours, "peers": peers})
    for each in skipped:
        yield json.dumps(each._asdict())


def _row(result: Comparison, names: Sequence[str]) -> list[str]:
    case = result.case
    stats = ",".join(case.stats) or "none"
    row = [case.case, case.kernel, stats, f"{median(result.ours.rounds_ms):.3f}"]
    for peer in (result.peers[name] for name in names):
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


def _remarks(results: Sequence[Comparison]) -> Iterator[str]:
    """Each peer's notes and problems, once for all the cases that share one."""
    for name in results[0].peers:
        cases: dict[str, list[str]] = {}
        for result in results:
            if remark := result.peers[name].problem or result.peers[name].note:
                cases.setdefault(remark, []).append(result.case.case)
        for remark, names in cases.items():
            yield f"{name} ({', '.join(names)}): {remark}"


def _means(results: Sequence[Comparison], names: Sequence[str]) -> Iterator[str]:
    for name in names:
        timed = [each for each in results if not each.peers[name].problem]
        if len(timed) > 1:
            mean = geometric_mean(median(_ratios(each.ours, each.peers[name])) for each in timed)
            yield f"{name} / {OURS}: {mean:.2f} in the geometric mean of {len(timed)} cases"


def _place(case: Case) -> list[str]:
    if case.backend == "cpu":
        return ["backend  cpu", f"threads  {case.threads}"]
    software = " (software: these times say little about a GPU)" if case.software else ""
    return [f"adapter  {case.adapter}", f"driver   {case.driver}{software}"]


def _table(results: Sequence[Comparison]) -> list[str]:
    first = results[0]
    names = [n for n in first.peers if not all(each.peers[n].unsupported for each in results)]
    labels = ["case", "kernel", "stats"]
    header = [*labels, f"{OURS} ms"]
    for name in names:
        header += [f"{name} ms", f"{name} / {OURS}"]
    return [
        "",
        f"dtype    {first.case.dtype}",
        *_align([header, *(_row(result, names) for result in results)], len(labels)),
        *_means(results, names),
        *_remarks(results),
    ]


def text_lines(results: Sequence[Comparison], skipped: Sequence[SkippedCase]) -> Iterator[str]:
    if results:
        yield from _place(results[0].case)
        yield f"rounds   {len(results[0].ours.rounds_ms)}"
        for _, of_one_type in groupby(results, lambda result: result.case.dtype):
            yield from _table(list(of_one_type))
        yield ""
        yield f"Medians over the rounds, and each ratio's range. Above 1, {OURS} is faster."
        yield "Peers compute no statistics unless it says so under a table."
    for case, dtype, reason in skipped:
        yield f"{case} in {dtype} was skipped: {reason}"
    if results and results[0].case.software:
        yield ""
        yield "Without a GPU, attnscope runs on its CPU backend. `--backend cpu` compares that one."

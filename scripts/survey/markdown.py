"""The report for people, made from the same data as the JSON."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .step import Figures, Status

LONGEST_CELL = 120
SOFTWARE = "**a software driver: these are CPU times, and say little about a GPU**"

# Heading, key and format.
Column = tuple[str, str, str]
CASE: list[Column] = [("case", "case", ""), ("type", "dtype", "")]
MS: Column = ("ms", "median_ms", ".3f")
SPEED: list[Column] = [
    MS,
    ("device ms", "device_ms", ".3f"),
    ("GFLOP/s", "gflops", ",.1f"),
    ("GB/s", "gb_per_s", ",.1f"),
    ("of multiply-add rate", "share_of_fma", ".0%"),
    ("of copy bandwidth", "share_of_copy", ".0%"),
]
TABLES: dict[str, list[Column]] = {
    "validation": [("kernel", "kernel", ""), ("seconds", "seconds", ".1f")],
    "cases": [*CASE, ("flags", "flags", ""), ("kernel", "kernel", ""), *SPEED],
    "serving": [
        ("pair", "pair", ""),
        ("A", "subject.label", ""),
        ("B", "baseline.label", ""),
        ("A ms", "subject.median_ms", ".3f"),
        ("B ms", "baseline.median_ms", ".3f"),
        ("time A / B", "ratio", ".2f"),
        ("memory A / B", "memory_ratio", ".3f"),
    ],
    "tiles": [*CASE, ("tile", "tile", ""), *SPEED],
    "peers": [
        *CASE,
        ("peer", "peer", ""),
        MS,
        ("peer / attnscope", "ratio", ".2f"),
        ("against", "against", ""),
    ],
}


def render(report: Figures) -> str:
    lines = ["# attnscope GPU report", "", *_summary(report)]
    for section, columns in TABLES.items():
        tried = [step for step in report[section] if step["status"] != Status.LEFT_OUT]
        if tried:
            lines += ["", f"## {section.capitalize()}", "", *_table(columns, tried)]
    if any(step["status"] == Status.OK for step in report["peers"]):
        lines += [
            "",
            "Above 1, attnscope is faster. It computes entropy, and peers don't unless it says so.",
            "Each time is from one process; `scripts/compare` gives steadier ratios.",
        ]
    for title, body in (("Left out", _left_out(report)), ("Faults", _faults(report))):
        if found := list(body):
            lines += ["", f"## {title}", "", *found]
    return "\n".join(lines).rstrip() + "\n"


def _summary(report: Figures) -> Iterator[str]:
    adapter = report["adapter"]
    statuses = [step["status"] for section in TABLES for step in report[section]]
    counts = [f"{statuses.count(each)} {each.value}" for each in Status if each in statuses]
    yield f"- Adapter: {adapter['name']}, on {adapter['api']}"
    yield f"- Driver: {adapter['driver']} ({SOFTWARE if adapter['software'] else 'hardware'})"
    yield f"- Machine: {report['machine']}"
    yield f"- Run: {report['date']}, {report['seconds']:.0f} s of {report['budget_s']:.0f} s"
    if report["small"]:
        yield "- Shapes: **small, for a rehearsal**. They are not the named cases' own"
    yield f"- Steps: {', '.join(counts)}"


def _table(columns: Sequence[Column], steps: Sequence[Figures]) -> Iterator[str]:
    yield _row([*(heading for heading, _, _ in columns), "result"])
    yield _row([*("---:" if spec else "---" for _, _, spec in columns), "---"])
    for step in steps:
        values = {**step.get("bench", {}), **step}
        for side in ("subject", "baseline"):
            values.update({f"{side}.{key}": x for key, x in values.get(side, {}).items()})
        cells = ["" if values.get(k) is None else format(values[k], f) for _, k, f in columns]
        yield _row([*cells, _result(step)])


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _result(step: Figures) -> str:
    if Status(step["status"]).is_fault:
        return f"**{step['status']}**"
    words = ": ".join(filter(None, [step["status"], step["detail"], step.get("note")])).split()
    text = " ".join(words).replace("|", "\\|")
    return text if len(text) <= LONGEST_CELL else f"{text[:LONGEST_CELL]}..."


def _name(step: Figures) -> str:
    keys = ["case", "pair", "dtype", "flags", "kernel", "tile", "peer"]
    return " ".join(step[key] for key in keys if step.get(key))


def _left_out(report: Figures) -> Iterator[str]:
    for section in TABLES:
        if names := [_name(s) for s in report[section] if s["status"] == Status.LEFT_OUT]:
            yield f"- For lack of time, from {section}: {', '.join(names)}."
    if absent := report["absent_peers"]:
        yield f"- Peers that are not installed: {', '.join(absent)}. See `scripts/compare --help`."


def _faults(report: Figures) -> Iterator[str]:
    if error := report["matrices_error"]:
        yield f"`devices` failed, so no matrix kernel ran:\n\n```text\n{error}\n```\n"
    for section in TABLES:
        for step in report[section]:
            if Status(step["status"]).is_fault:
                yield f"{_name(step)} ({section}) {step['status']}:\n"
                yield f"```text\n{step['detail']}\n```\n"

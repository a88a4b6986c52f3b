"""A benchmark case. attnscope defines the cases, and peers take their shapes from its report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

#: The pairs of `attnscope bench --serving` that decode from a quantised cache, named for its type.
QUANTISED = ["q8", "q4"]


@dataclass(frozen=True)
class Case:
    """What attnscope ran and where. The fields are keys of `attnscope bench --json`."""

    case: str
    dtype: str
    stats: list[str]
    kernel: str
    backend: str
    #: These three are None on the CPU backend, and `threads` on the GPU.
    adapter: str | None
    driver: str | None
    software: bool | None
    threads: int | None
    operation: str
    batch: int
    heads: int
    kv_heads: int | None
    queries: int
    keys: int
    head_dim: int | None
    causal: bool
    window: int | None
    keep_first: int | None
    ragged: bool = False

    @classmethod
    def from_report(cls, report: Mapping[str, Any]) -> Case:
        return cls(**{key.name: report[key.name] for key in fields(cls) if key.name in report})

    @classmethod
    def from_quantised_pair(cls, report: Mapping[str, Any]) -> Case:
        """The step on the quantised cache. Its `dtype` is that of the stored keys and values."""
        names = {"case": report["pair"], "dtype": report["pair"], "operation": "attention"}
        options = {"stats": [], "causal": True, "window": None, "keep_first": 0}
        return cls.from_report({**report, **report["subject"], **names, **options})

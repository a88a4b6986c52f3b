"""A benchmark case. attnscope defines the cases, and peers take their shapes from its report."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    """What attnscope ran and where. The fields are keys of `attnscope bench --json`."""

    case: str
    dtype: str
    stats: list[str]
    kernel: str
    adapter: str
    driver: str
    software: bool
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

"""Sends results between the ranks of `torch.distributed`."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from ._partial import Partial


def gather(part: Partial, group: Any = None) -> list[Partial]:
    """Every rank's part of one call, for `merge` or `finish`. Every rank must call it."""
    return [part.other_from_bytes(message) for message in from_each_rank(part.to_bytes(), group)]


def from_each_rank(value: Any, group: Any = None) -> list[Any]:
    """In the ranks' order. Without a process group there is only this one's."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values

"""Finds the rule behind a model's mask, so that the kernels can skip what it hides."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

#: An additive mask hides a key at or below this, as attnscope's `bias` does.
HIDDEN = -1e8


@dataclass(frozen=True)
class Rule:
    """A band of keys for each query, and the keys that are not padding."""

    query_offset: int
    lookahead: int | None = None
    window: int | None = None
    #: `[B, Nk]`, or None if all are real.
    real_keys: Tensor | None = None

    def allows(self, rows: range, keys: int, device: object = None) -> Tensor:
        """`[B or 1, 1, len(rows), keys]`."""
        import torch

        key = torch.arange(keys, device=device)
        position = torch.arange(rows.start, rows.stop, device=device)[:, None] + self.query_offset
        visible = torch.ones(1, 1, len(rows), keys, dtype=torch.bool, device=device)
        if self.lookahead is not None:
            visible &= key <= position + self.lookahead
        if self.window is not None:
            visible &= key > position - self.window
        return visible if self.real_keys is None else visible & self.real_keys[:, None, None]


def as_visible(mask: Tensor) -> Tensor | None:
    """True for each key that a mask leaves, or None if it also adds to their scores."""
    import torch

    if not mask.is_floating_point():
        return mask.bool()
    visible = mask == 0
    only_hides = (visible | (mask <= max(HIDDEN, torch.finfo(mask.dtype).min))).all()
    return visible if only_hides else None


def find_rule(rows_of: Callable[[range], Tensor], blocks: list[range], keys: int) -> Rule | None:
    """The rule that gives a mask exactly, if any does.

    `rows_of` returns some queries' part of the mask, as `[B, H or 1, rows, keys]`.
    """
    import torch

    queries = blocks[-1].stop
    real_keys, ahead, behind = None, -queries, keys
    for rows in blocks:
        if (visible := as_visible(rows_of(rows))) is None:
            return None
        seen = visible.any(2).any(1)
        real_keys = seen if real_keys is None else real_keys | seen
        pairs = visible.any(0).any(0)
        query = torch.arange(rows.start, rows.stop, device=pairs.device)
        if (has_key := pairs.any(1)).any():
            first, last = pairs.byte().argmax(1), keys - 1 - pairs.flip(1).byte().argmax(1)
            behind = min(behind, int((first - query)[has_key].min()))
            ahead = max(ahead, int((last - query)[has_key].max()))
    if real_keys is None or not real_keys.any():
        return None

    ever_seen = real_keys.any(0).nonzero()
    hides_later = ahead < int(ever_seen.max())
    hides_earlier = behind > int(ever_seen.min()) - (queries - 1)
    # A cache of a fixed size has empty slots after the last query's own key.
    offset = min(ahead, keys - queries) if hides_later else keys - queries
    if hides_earlier and behind > offset:
        return None
    rule = Rule(
        offset,
        lookahead=ahead - offset if hides_later else None,
        window=offset - behind + 1 if hides_earlier else None,
        real_keys=None if real_keys.all() else real_keys,
    )
    for rows in blocks:
        if (as_visible(rows_of(rows)) != rule.allows(rows, keys, real_keys.device)).any():
            return None
    return rule

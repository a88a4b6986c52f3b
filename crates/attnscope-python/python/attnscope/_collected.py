"""What is collected of one layer, and how its passes are joined into arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from . import _native
from ._arrays import Array
from ._kept import Kept

#: These hold the indices of keys.
_INDICES = ("argmax", "top_keys")
_PER_KEY = ("key_mass", "visible_queries")


@dataclass
class Pass:
    """One call's arrays. Their first axis is the sequences, and the second the heads."""

    arrays: dict[str, Array]
    #: Which of the watched batches it belongs to, and where its queries and keys start in that.
    batch: int
    first_query: int
    first_key: int


@dataclass
class Layer:
    #: Its module's index in the model, and which use of that module in a forward pass it is.
    place: tuple[int, int]
    name: str
    #: "self", "encoder", "decoder" or "cross".
    kind: str
    totals: _native.Totals
    #: How many it has seen.
    batches: int = 0
    passes: list[Pass] = field(default_factory=list)
    kept: Kept = field(default_factory=Kept)

    def add(self, arrays: dict[str, Array], batch: int, first_key: int) -> None:
        last = self.passes[-1] if self.passes and self.passes[-1].batch == batch else None
        first_query = last.first_query + last.arrays["real"].shape[2] if last else 0
        for name in arrays.keys() & set(_INDICES):
            arrays[name] = np.where(arrays[name] < 0, -1, arrays[name] + first_key)
        # Summed now, or generating would take memory in the square of its length.
        for name in arrays.keys() & set(_PER_KEY):
            arrays[name] = _sum(last.arrays.pop(name) if last else None, arrays[name], first_key)
        self.passes.append(Pass(arrays, batch, first_query, first_key))


def _sum(earlier: Array | None, own: Array, first_key: int) -> Array:
    earlier = own[..., :0] if earlier is None or len(earlier) != len(own) else earlier
    total = np.zeros((*own.shape[:2], max(earlier.shape[2], first_key + own.shape[2])), own.dtype)
    total[..., : earlier.shape[2]] = earlier
    total[..., first_key : first_key + own.shape[2]] += own
    return total


def join(layers: Sequence[Layer], name: str) -> Array:
    """`[layers, B, H, ...]`. Batches follow each other along `B`, and their steps along `Nq`."""
    blocks = []
    for index, layer in enumerate(layers):
        first_sequence, batch, sequences = 0, None, 0
        for each in layer.passes:
            if each.batch != batch:
                first_sequence, batch, sequences = first_sequence + sequences, each.batch, 0
            sequences = max(sequences, len(each.arrays["real"]))
            if (array := each.arrays.get(name)) is not None:
                along = [0] if name in _PER_KEY else [each.first_query]
                along += [each.first_key if name == "weights" else 0] * (array.ndim - 3)
                blocks.append(([index, first_sequence, 0, *along], array[None]))
    if not blocks:
        raise ValueError("no attention layer ran in this process")
    ends = [np.add(start, array.shape) for start, array in blocks]
    shape, dtype = np.max(ends, axis=0), blocks[0][1].dtype
    shape[0] = len(layers)
    nothing = 0 if name in _PER_KEY else {"f": np.nan, "i": -1, "b": False}[dtype.kind]
    joined = np.full(shape, nothing, dtype)
    for (start, array), end in zip(blocks, ends, strict=True):
        if name == "weights":
            joined[tuple(map(slice, start[:-1], end[:-1]))] = 0
        joined[tuple(map(slice, start, end))] = array
    return joined

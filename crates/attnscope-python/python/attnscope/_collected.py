"""What is collected of one layer, and how its passes are joined into arrays."""

from __future__ import annotations

import copyreg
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
    #: Where its queries and keys start in its batch.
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
    first_batch: int | None = None
    #: Those of each batch, by its number.
    passes: dict[int, list[Pass]] = field(default_factory=dict)
    kept: Kept = field(default_factory=Kept)

    def add(self, batch: int, new: Pass) -> None:
        earlier, arrays = self.passes.setdefault(batch, []), new.arrays
        for name in arrays.keys() & set(_INDICES):
            arrays[name] = np.where(arrays[name] < 0, -1, arrays[name] + new.first_key)
        # Summed now, or generating would take memory in the square of its length.
        for name in arrays.keys() & set(_PER_KEY):
            so_far = earlier[-1].arrays.pop(name) if earlier else None
            arrays[name] = _sum(so_far, arrays[name], new.first_key)
        # The cache has taken back tokens that were guessed wrongly.
        while earlier and earlier[-1].first_query >= new.first_query:
            earlier.pop()
        for last in earlier[-1:]:
            queries = new.first_query - last.first_query
            last.arrays = {name: array[:, :, :queries] for name, array in last.arrays.items()}
        earlier.append(new)


def _totals_of(lists: list[list[float]]) -> _native.Totals:
    totals = _native.Totals(len(lists))
    totals.join_lists(lists)
    return totals


copyreg.pickle(_native.Totals, lambda totals: (_totals_of, (totals.to_lists(),)))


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
        first_sequence = 0
        for passes in layer.passes.values():
            for each in passes:
                if (array := each.arrays.get(name)) is not None:
                    along = [0] if name in _PER_KEY else [each.first_query]
                    along += [each.first_key if name == "weights" else 0] * (array.ndim - 3)
                    blocks.append(([index, first_sequence, 0, *along], array[None]))
            first_sequence += max(len(each.arrays["real"]) for each in passes)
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

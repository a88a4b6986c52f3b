"""A case's shape and inputs, and sampled rows of its result in plain f64."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# The linters run without numpy.
Array = Any

CHECKED_ROWS = 16
# Drawing each value of a large input would outlast the timing. A prime period keeps rows distinct.
RANDOM_PERIOD = 1_000_003


class WrongResult(Exception):
    """The peer's output is out of tolerance."""


@dataclass(frozen=True)
class Problem:
    adapter: str
    operation: str
    dtype: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    causal: int
    window: int
    keep_first: int

    @classmethod
    def parse(cls, args: Sequence[str]) -> Problem:
        adapter, operation, dtype, *numbers = args
        return cls(adapter, operation, dtype, *map(int, numbers))

    @property
    def hides_keys(self) -> bool:
        """A lone causal query sees every key."""
        return bool(self.window or (self.causal and self.queries > 1))

    @property
    def is_plain_causal(self) -> bool:
        """Whether a peer's causal flag says it all, whichever corner it aligns the diagonal to."""
        return self.hides_keys and not self.window and self.queries == self.keys

    def visible(self, query: Array, key: Array) -> Array:
        """Broadcasts, over numpy's arrays or PyTorch's."""
        position = query + self.keys - self.queries
        seen = key <= position + (0 if self.causal else self.keys + self.queries)
        if self.window:
            seen &= (key > position - self.window) | (key < self.keep_first)
        return seen

    def inputs(self) -> list[Array]:
        """Unit-normal f32 scores, or q, k and v in shapes that need no grouped heads.

        Without a mask a group's heads become the queries of one head, which reads each key once.
        With one, each head gets keys of its own.
        """
        shapes = [(self.batch, self.heads, self.queries, self.keys)]
        if self.operation != "softmax":
            heads = self.heads if self.hides_keys else self.kv_heads
            tokens = [self.heads // heads * self.queries, self.keys, self.keys]
            shapes = [(self.batch, heads, count, self.dim) for count in tokens]
        random = np.random.default_rng(0)
        return [np.resize(random.standard_normal(RANDOM_PERIOD, np.float32), s) for s in shapes]

    def samples(self, inputs: Sequence[Array]) -> Iterator[tuple[tuple[int, ...], Array, float]]:
        """The index, result and entropy of some rows, from the inputs as the peer stores them."""
        shape = inputs[0].shape[:3]
        for row in np.linspace(0, np.prod(shape) - 1, CHECKED_ROWS, dtype=int):
            index = tuple(map(int, np.unravel_index(row, shape)))
            seen = self.visible(index[2] % self.queries, np.arange(self.keys))
            if not seen.any():
                continue
            logits = inputs[0][index].astype(float)
            if self.operation != "softmax":
                logits = inputs[1][index[:2]].astype(float) @ logits / self.dim**0.5
            # Unit-normal inputs can't overflow an f64, so no maximum is subtracted.
            weights = np.exp(logits) * seen
            out = weights = weights / weights.sum()
            if self.operation != "softmax":
                out = weights @ inputs[2][index[:2]].astype(float)
            yield index, out, -weights[seen] @ np.log(weights[seen])

    def check(self, what: str, found: Array, expected: Array, least_scale: float = 0) -> None:
        # Long rows have small results, which an absolute bound would hardly test.
        scale = max(np.abs(expected).max(), least_scale)
        bound = scale * (1e-4 if self.dtype == "f32" else 3e-2)
        error = np.abs(found - expected).max()
        if not error <= bound:
            raise WrongResult(f"{what} is off by {error:.2g}, expected within {bound:.2g}")

"""Follows a model's forward passes, and tells which of them continue a batch on its cache."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import Cache


@dataclass
class Batch:
    """Sequences that one cache holds."""

    #: Later batches have higher ones.
    number: int
    #: How many tokens the cache had when it was first seen.
    start: int
    #: `[B, 1]`: which sequences' last token was their end, or came after it.
    are_over: Tensor | None = None


@dataclass
class Entry:
    """A forward pass of the model, or of a model within it."""

    model: Any
    batch: Batch
    cache: Any
    ids: Tensor | None
    #: How many tokens its cache had before.
    past: int
    #: `[B, 1]`: which sequences have ended, in a step of generation.
    has_ended: Tensor | None
    has_layers: bool = False


class Passes:
    def __init__(self, settings: Any) -> None:
        """`settings` name the tokens that end and pad a generated sequence."""
        self.open: list[Entry] = []
        self._settings, self._numbers = settings, count()
        self._batches: WeakKeyDictionary[Any, Batch] = WeakKeyDictionary()

    def enter(self, model: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        # Ctrl-C skips `leave`.
        if any(entry.model is model for entry in self.open):
            self.open.clear()
        cache = _cache_among([*arguments, *named.values()])
        past = 0 if cache is None else int(cache.get_seq_length())
        batch = self._batches.get(cache) if past else None
        if batch is None or past <= batch.start:
            batch = Batch(next(self._numbers), past)
        ids = named.get("input_ids", arguments[0] if arguments else None)
        are_ids = isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point()
        ids = torch.as_tensor(ids).cpu() if are_ids else None
        self.open.append(Entry(model, batch, cache, ids, past, self._ended(batch.are_over, ids)))

    def leave(self, output: Any) -> None:
        if not self.open or not (entry := self.open.pop()).has_layers:
            return
        entry.batch.are_over = None
        if entry.ids is not None:
            ends_now = torch.isin(entry.ids[:, -1:], self._ids("eos_token_id"))
            entry.batch.are_over = ends_now | (
                False if entry.has_ended is None else entry.has_ended
            )
        # A model makes a cache if it is given none.
        returned = output.values() if isinstance(output, Mapping) else output
        made = _cache_among(returned) if isinstance(output, (Mapping, tuple)) else None
        for cache in (entry.cache, made):
            if cache is not None:
                self._batches[cache] = entry.batch

    def _ended(self, were_over: Tensor | None, ids: Tensor | None) -> Tensor | None:
        """`generate` feeds padding to a sequence that has ended, and does not mask it."""
        if were_over is None or ids is None or ids.shape != were_over.shape:
            return None
        fillers = torch.cat([self._ids("eos_token_id"), self._ids("pad_token_id")])
        return were_over & torch.isin(ids, fillers)

    def _ids(self, name: str) -> Tensor:
        ids = getattr(self._settings, name, None)
        return torch.tensor([] if ids is None else ids, dtype=torch.long).reshape(-1)


class Hook:
    """A copy of the model, or a saved one, gets a hook that does nothing."""

    def __init__(self, call: Callable[..., None] | None = None) -> None:
        self._call = call

    def __call__(self, *arguments: Any) -> None:
        if self._call:
            self._call(*arguments)

    def __reduce__(self) -> tuple[type[Hook], tuple[()]]:
        return Hook, ()


def _cache_among(values: Iterable[Any]) -> Any:
    return next((value for value in values if isinstance(value, Cache)), None)

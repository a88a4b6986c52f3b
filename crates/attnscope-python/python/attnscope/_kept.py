"""The tensors of a layer that are kept for the report, and how batches of them become one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ._models.layer import LayerCall


@dataclass
class _Batch:
    number: int
    call: LayerCall
    #: `[B, Nq]`.
    is_real: Tensor
    #: Whether each step since its first pass has been added.
    is_whole: bool = True
    #: The q, k and v of steps that `call` does not have yet, though its rule and `is_real` do.
    steps: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)

    def take_in_steps(self) -> None:
        parts = zip((self.call.q, self.call.k, self.call.v), *self.steps, strict=True)
        q, k, v = (torch.cat(each, dim=2) if self.steps else each[0] for each in parts)
        self.call, self.steps = replace(self.call, q=q, k=k, v=v), []

    @property
    def is_plain(self) -> bool:
        """Whether it can be padded, since no tensor has a value for each pair."""
        return self.call.mask is None and self.call.bias is None


@dataclass
class Kept:
    batches: list[_Batch] = field(default_factory=list)
    #: The sequences, heads, queries and keys of its first pass.
    shape: tuple[int, ...] = ()

    def start(self, number: int, call: LayerCall, is_real: Tensor, copies: dict[int, Any]) -> int:
        """Returns the bytes that it takes. `copies` has those of this pass's masks and biases."""
        new: list[Tensor] = []

        def shared(tensor: Tensor | None) -> Tensor | None:
            if tensor is not None and id(tensor) not in copies:
                new.append(_copy(tensor))
                copies[id(tensor)] = tensor, new[-1]
            return None if tensor is None else copies[id(tensor)][1]

        rule, keys = call.rule, call.k.shape[2]
        if rule.lookahead == 0 and call.mask is None and call.bias is None:
            keys = max(min(keys, rule.query_offset + call.q.shape[2]), 1)
        real_keys = None if rule.real_keys is None else _copy(rule.real_keys[:, :keys])
        own = replace(
            call,
            q=_copy(call.q),
            k=_copy(call.k[:, :, :keys]),
            v=_copy(call.v[:, :, :keys]),
            rule=replace(rule, real_keys=real_keys),
            mask=shared(call.mask),
            bias=shared(call.bias),
            sink=shared(call.sink),
        )
        self.shape = self.shape or (*own.q.shape[:3], keys)
        self.batches.append(_Batch(number, own, is_real))
        return sum(tensor.nbytes for tensor in (own.q, own.k, own.v, *new))

    def extend(self, number: int, step: LayerCall, is_real: Tensor) -> int:
        """Adds a step on a cache, if the batch and the step together are one causal call.

        Returns the bytes that it takes.
        """
        batch = next((x for x in reversed(self.batches) if x.number == number), None)
        if batch is None or not batch.is_whole:
            return 0
        call, batch.is_whole = batch.call, False
        if not batch.is_plain or len(step.q) != len(call.q):
            return 0
        if step.mask is not None or step.bias is not None:
            return 0
        real_keys = torch.cat([_real_keys(call), step.real_queries()], dim=1)
        queries, new, keys = batch.is_real.shape[1], step.q.shape[2], real_keys.shape[1]
        last_key = (batch.steps[-1][1] if batch.steps else call.k)[:, :, -1]
        # A window drops part of a cache, and beam search reorders it.
        if step.k.shape[2] < keys or not torch.equal(step.k[:, :, keys - new - 1].cpu(), last_key):
            return 0
        rule = replace(call.rule, lookahead=0, real_keys=real_keys)
        expected = rule.allows(range(queries, queries + new), keys)
        found = step.rule.allows(range(new), step.k.shape[2], step.k.device).cpu()
        is_causal = call.rule.lookahead == 0 or queries == 1
        if not is_causal or found[..., keys:].any() or (found[..., :keys] != expected).any():
            return 0
        own = slice(keys - new, keys)
        batch.steps.append((_copy(step.q), _copy(step.k[:, :, own]), _copy(step.v[:, :, own])))
        batch.call = replace(call, rule=rule)
        batch.is_real, batch.is_whole = torch.cat([batch.is_real, is_real], dim=1), True
        return sum(tensor.nbytes for tensor in batch.steps[-1])


def as_one_batch(layers: Sequence[Kept]) -> tuple[list[dict[str, Any]], list[int], bool]:
    """Each layer's keywords, the batches that they cover, and whether any step is left out."""
    for layer in layers:
        for batch in layer.batches:
            batch.take_in_steps()
    numbers: list[int] = []
    for batches in zip(*(layer.batches for layer in layers), strict=False):
        firsts = [layer.batches[0] for layer in layers]
        is_aligned = len({batch.number for batch in batches}) == 1
        if numbers and not (is_aligned and all(map(_can_join, firsts, batches))):
            break
        numbers.append(batches[0].number)
    chosen = [layer.batches[: len(numbers)] for layer in layers]
    # Only steps that every layer has can be shown.
    lengths = [min(x.call.q.shape[2] for x in each) for each in zip(*chosen, strict=True)]
    is_cut = not all(batch.is_whole for batches in chosen for batch in batches)
    if is_cut:
        chosen = [list(map(_first_queries, batches, lengths)) for batches in chosen]
    return [_keywords(batches) for batches in chosen], numbers, is_cut


def _can_join(first: _Batch, other: _Batch) -> bool:
    a, b = first.call, other.call
    same_sink = a.sink is None or torch.equal(a.sink, b.sink)
    is_by_position = a.rule.lookahead is not None or a.rule.window is not None
    from_start = not is_by_position or a.rule.query_offset == b.rule.query_offset == 0
    same_rule = (a.rule.lookahead, a.rule.window) == (b.rule.lookahead, b.rule.window)
    return first.is_plain and other.is_plain and same_sink and same_rule and from_start


def _first_queries(batch: _Batch, queries: int) -> _Batch:
    call, dropped = batch.call, batch.call.q.shape[2] - queries
    if dropped == 0 or not batch.is_plain:
        return batch
    keys = call.k.shape[2] - dropped
    rule = replace(call.rule, real_keys=_real_keys(call)[:, :keys])
    q, k, v = call.q[:, :, :queries], call.k[:, :, :keys], call.v[:, :, :keys]
    return replace(
        batch, call=replace(call, q=q, k=k, v=v, rule=rule), is_real=batch.is_real[:, :queries]
    )


def _keywords(batches: Sequence[_Batch]) -> dict[str, Any]:
    calls = [batch.call for batch in batches]
    q, k, v = (_stack([getattr(call, name) for call in calls], 2) for name in "qkv")
    is_real, real_keys = (
        _stack([x.is_real for x in batches], 1),
        _stack([*map(_real_keys, calls)], 1),
    )
    rule = replace(calls[0].rule, real_keys=None if real_keys.all() else real_keys)
    call = replace(calls[0], rule=rule)
    keywords = {"q": q, "k": k, "v": v, **call.options(), **call.tensors()}
    is_square = q.shape[2] == k.shape[2] and rule.query_offset == 0
    if is_square or (rule.lookahead is None and rule.window is None):
        keywords["query_offset"] = None
    if is_real.all():
        return keywords

    # Padded queries must see no key, or they would count.
    lengths = (is_real * torch.arange(1, q.shape[2] + 1)).amax(1)
    keywords["query_lengths"] = lengths
    if is_square and rule.real_keys is not None and torch.equal(real_keys, is_real):
        keywords["key_lengths"] = lengths
    elif is_square:
        keywords["query_offset"] = 0
    is_before_end = torch.arange(q.shape[2]) < lengths[:, None]
    is_left = is_real.cumsum(1) == 0
    if (is_before_end & ~is_real & ~(is_left & (rule.lookahead == 0))).any():
        mask = keywords["mask"]
        keywords["mask"] = is_real[:, None, :, None] & (True if mask is None else mask)
    return keywords


def _real_keys(call: LayerCall) -> Tensor:
    given, (batch, _, keys, _) = call.rule.real_keys, call.k.shape
    return torch.ones(batch, keys, dtype=torch.bool) if given is None else given.expand(batch, -1)


def _stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Along their first axis, with zeros after those that are shorter along `axis`."""
    if len(tensors) == 1:
        return tensors[0]
    longest, after = max(x.shape[axis] for x in tensors), [0, 0] * (tensors[0].ndim - 1 - axis)
    pad = torch.nn.functional.pad
    return torch.cat([pad(x, [*after, 0, longest - x.shape[axis]]) for x in tensors])


def _copy(tensor: Tensor) -> Tensor:
    """A cache or an optimiser may change the original, and a view would hold all of its base."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)

"""Collects statistics from a live model."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from . import _native
from ._arrays import to_native
from ._calls import attention
from ._collected import Layer, Pass
from ._implementation import attend, attend_with
from ._models.hooks import intercepting
from ._models.layer import LayerCall
from ._passes import Hook, Passes
from ._request import BackendName, listed, take_backend
from ._scope import Scope
from .distributed import from_each_rank
from .functions import table

#: What a head's summary is made from, in the order that `Totals.add` takes them.
_OF_SUMMARIES = ["entropy", "visible_keys", "max_logit", "sink_mass", "prefix_mass"]
_CROSS = re.compile(r"cross_?att|encoder_att|encdecatt", re.IGNORECASE)


@contextmanager
def watch(
    model: Any,
    stats: str | Iterable[str] = ("entropy",),
    *,
    tokenizer: Any = None,
    prefix: int | None = None,
    top: int | None = None,
    report_memory: int = 1 << 30,
    across_ranks: bool = True,
    backend: BackendName = "auto",
) -> Iterator[Scope]:
    """Collects from each attention layer of a transformers model, and leaves its outputs alone.

    `stats` are kept for each query or key; with none, only `heads()` and the report are. The report
    needs each layer's q, k and v: those of the first batch are kept, and of later ones while they
    take under `report_memory` bytes. Under `torch.distributed`, leaving the block joins the ranks'
    summaries, so every rank must watch unless `across_ranks` is false.
    """
    names, per_key = _native.statistics(listed(stats))
    if summaries := {"head_summary", "width_by_position"}.intersection(names):
        raise ValueError(f"`stats`: found {summaries.pop()}, but summaries come from `heads()`")
    if top is not None or {"top_keys", "top_weights"}.intersection(names):
        names = list(dict.fromkeys([*names, "top_keys", "top_weights"]))
    modules = model.modules() if isinstance(model, torch.nn.Module) else []
    models = [each for each in modules if isinstance(each, PreTrainedModel)]
    if not models:
        raise TypeError(f"`model`: found {type(model).__name__}, expected a transformers model")
    settings = {"prefix": prefix, "top": top, "backend": backend}
    take_backend(dict(settings))
    scope = Scope(names, settings, models[0].name_or_path or None, tokenizer)
    watcher = _Watcher(model, models[0], scope, per_key, report_memory)
    with ExitStack() as hooks:
        hooks.enter_context(intercepting(model, watcher.attend))
        for each in models:
            enter, leave = Hook(watcher.enter), Hook(watcher.leave)
            hooks.enter_context(each.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(each.register_forward_hook(leave, always_call=True))
        yield scope
    if across_ranks:
        _join_ranks(scope)


@dataclass
class _Forward:
    """What the layers of one outermost forward pass share."""

    #: Whether there is still room to keep tensors.
    has_room: bool
    uses: Counter[int] = field(default_factory=Counter)
    findings: dict[Any, Any] = field(default_factory=dict)
    copies: dict[int, Any] = field(default_factory=dict)
    #: Those of the latest self-attention, which cross-attention has too.
    real_queries: Tensor | None = None
    kinds_with_tokens: set[str] = field(default_factory=set)


class _Watcher:
    def __init__(
        self, model: Any, outermost: Any, scope: Scope, per_key: list[str], report_memory: int
    ) -> None:
        named = enumerate(model.named_modules())
        self._modules = {id(module): (index, name) for index, (name, module) in named}
        self._has_encoder = getattr(outermost.config, "is_encoder_decoder", False)
        self._scope, self._per_key, self._report_memory = scope, per_key, report_memory
        self._kept_bytes = 0
        self._passes = Passes(getattr(outermost, "generation_config", outermost.config))
        self._forward = _Forward(has_room=False)

    def enter(self, model: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        self._passes.enter(model, arguments, named)
        if len(self._passes.open) == 1:
            self._forward = _Forward(has_room=self._kept_bytes < self._report_memory)

    def leave(self, _model: Any, _arguments: Any, output: Any) -> None:
        self._passes.leave(output)
        if not self._passes.open:
            self._forward = _Forward(has_room=False)

    @torch.compiler.disable
    def attend(self, own: Callable[..., Any], module: Any, *arguments: Any, **options: Any) -> Any:
        # Outside a forward pass, gradient checkpointing is running a layer again.
        if not self._passes.open:
            return own(module, *arguments, **options)
        config = getattr(module, "config", self._passes.open[-1].model.config)
        call = LayerCall.read(
            module,
            *arguments,
            implementation=config._attn_implementation or "eager",
            findings=self._forward.findings,
            **options,
        )
        layer, scope = self._layer_of(module, call), self._scope
        is_real = self._real_queries(layer, call)
        # Padded queries may see keys, and must not add to their sums.
        apart = [] if is_real.all() else self._per_key
        stats = [name for name in [*_OF_SUMMARIES, *scope._stats] if name not in apart]
        keywords = {**call.options(), **call.tensors(), **scope._settings}
        if own is attend and scope._settings == {"prefix": None, "top": None, "backend": "auto"}:
            returned, result = attend_with(call, stats, options)
        else:
            with torch.no_grad():
                result = attention(call.q, call.k, stats=stats, **keywords)
            returned = own(module, *arguments, **options)
        found = dict(result)
        if apart:
            real = table(is_real)
            keywords.update(stats=apart, top=None, mask_mod=lambda b, h, i, j: real[b, i])
            with torch.no_grad():
                found.update(attention(call.q, call.k, **keywords))
        self._record(layer, call, is_real, found)
        return returned

    def _layer_of(self, module: Any, call: LayerCall) -> Layer:
        index, name = self._modules[id(module)]
        place = (index, self._forward.uses[index])
        self._forward.uses[index] += 1
        if place not in self._scope._layers:
            kind = "self"
            if getattr(module, "is_cross_attention", False) or _CROSS.search(name):
                kind = "cross"
            elif self._has_encoder:
                is_decoder = "decoder" in name or getattr(module, "is_causal", False)
                kind = "decoder" if is_decoder else "encoder"
            self._scope._layers[place] = Layer(place, name, kind, _native.Totals(call.q.shape[1]))
        return self._scope._layers[place]

    def _real_queries(self, layer: Layer, call: LayerCall) -> Tensor:
        if layer.kind != "cross":
            is_real, has_ended = call.real_queries(), self._passes.open[-1].has_ended
            if has_ended is not None and has_ended.shape == is_real.shape:
                is_real = is_real & ~has_ended
            self._forward.real_queries = is_real
        known, shape = self._forward.real_queries, (call.q.shape[0], call.q.shape[2])
        fits = known is not None and known.shape == shape
        return known if fits else torch.ones(shape, dtype=torch.bool)

    def _record(
        self, layer: Layer, call: LayerCall, is_real: Tensor, found: dict[str, Tensor]
    ) -> None:
        scope, forward, entry = self._scope, self._forward, self._passes.open[-1]
        arrays = {name: to_native(name, found[name]) for name in {*_OF_SUMMARIES, *scope._stats}}
        rows = [arrays[name] for name in _OF_SUMMARIES]
        layer.totals.add(rows, is_real.numpy(), has_sink=call.sink is not None)

        entry.has_layers, batch = True, entry.batch.number
        first_query, queries, keys = (
            entry.past - entry.batch.start,
            call.q.shape[2],
            call.k.shape[2],
        )
        if first_query == 0:
            layer.batches += 1
            layer.first_batch = batch if layer.first_batch is None else layer.first_batch
        if scope._stats:
            # A cache with a window has dropped its first keys.
            first_key = 0 if layer.kind == "cross" else max(entry.past + queries - keys, 0)
            own = {name: arrays[name] for name in scope._stats}
            layer.add(
                batch, Pass({**own, "real": is_real.numpy()[:, None]}, first_query, first_key)
            )
            scope._arrays.clear()
        if first_query > 0:
            self._kept_bytes += layer.kept.extend(batch, call, is_real)
        elif forward.has_room:
            self._kept_bytes += layer.kept.start(batch, call, is_real, forward.copies)

        if batch == layer.first_batch and layer.kind not in forward.kinds_with_tokens:
            forward.kinds_with_tokens.add(layer.kind)
            if layer.kind == "cross":
                scope._token_ids["cross"] = scope._token_ids.get("encoder", [])
            elif entry.ids is not None and entry.ids.shape[1] == queries:
                ids = scope._token_ids.setdefault(layer.kind, [])
                ids += entry.ids[0].tolist() if len(ids) == entry.past else []


def _join_ranks(scope: Scope) -> None:
    """Every rank adds in the same order, and so has the same summaries."""
    own = [(x.place, x.name, x.kind, x.totals.to_lists()) for x in scope._layers.values()]
    if len(ranks := from_each_rank(own)) == 1:
        return
    joined: dict[tuple[int, int], _native.Totals] = {}
    for place, name, kind, lists in (layer for layers in ranks for layer in layers):
        totals = joined.setdefault(place, _native.Totals(len(lists)))
        totals.join_lists(lists)
        scope._layers.setdefault(place, Layer(place, name, kind, totals)).totals = totals

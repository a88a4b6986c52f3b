"""One call of an attention layer, in attnscope's terms."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .masks import Rule, as_visible, find_rule

#: On a mask that nobody changes, this attribute is a dict for what was found out about it.
FINDINGS = "_attnscope_findings"
#: Older code pads with -1e4.
_LOW_ENOUGH_TO_PAD = -9000
#: The most elements of a mask that are examined at once.
_BLOCK_ELEMENTS = 1 << 24


@dataclass
class LayerCall:
    q: Tensor
    k: Tensor
    v: Tensor
    rule: Rule
    #: What the rule cannot say.
    mask: Tensor | None
    bias: Tensor | None
    sink: Tensor | None
    scale: float | None
    softcap: float | None
    dropout: float

    @classmethod
    def read(
        cls,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        *,
        implementation: str,
        findings: dict[Any, Any] | None = None,
        **options: Any,
    ) -> LayerCall:
        """From an attention function's arguments. `findings` spares examining a mask again."""
        for name in ("indices", "block_indices"):
            if options.get(name) is not None:
                raise ValueError(f"attnscope cannot follow the `{name}` of {type(module).__name__}")
        batch = max(len(query), len(key))
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))
        queries, keys = query.shape[2], key.shape[2]
        is_causal = options.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        rule, mask, bias = Rule(keys - queries), None, options.get("position_bias")

        if "flash" in implementation:
            rule = _rule_of_flash(attention_mask, queries, keys, is_causal, options)
        elif attention_mask is not None:
            findings = getattr(attention_mask, FINDINGS, {} if findings is None else findings)
            which = (id(attention_mask), queries, keys)
            if which not in findings:
                # Holding the mask keeps its id from passing to another.
                held = None if hasattr(attention_mask, FINDINGS) else attention_mask
                findings[which] = held, _describe(attention_mask, query.shape[1], queries, keys)
            rule, mask, added = findings[which][1]
            if added is not None:
                bias = added if bias is None else bias + added
        elif is_causal and queries > 1 and _leaves_out_causal_masks(module, implementation):
            rule = Rule(0, lookahead=0)

        sink = options.get("s_aux", options.get("sinks"))
        return cls(
            *(query, key, value, rule, mask, bias),
            sink=None if sink is None else sink.reshape(-1),
            scale=options.get("scaling"),
            softcap=options.get("softcap"),
            dropout=options.get("dropout") or 0.0,
        )

    def options(self) -> dict[str, Any]:
        """Without dropout, which changes no statistic."""
        rule = self.rule
        position = {"lookahead": rule.lookahead, "window": rule.window}
        scores = {"scale": self.scale, "softcap": self.softcap}
        return {"query_offset": rule.query_offset, **position, **scores}

    def tensors(self) -> dict[str, Any]:
        """Beside `q`, `k` and `v`."""
        real_keys = self.rule.real_keys
        mask = self.mask if real_keys is None else real_keys[:, None, None]
        return {"mask": mask, "bias": self.bias, "sink": self.sink}

    def real_queries(self) -> Tensor:
        """`[B, Nq]` on the CPU. In self-attention, a query is padding if its own key is hidden."""
        batch, _, queries, _ = self.q.shape
        first, keys, mask = self.rule.query_offset, self.k.shape[2], self.tensors()["mask"]
        is_real = torch.ones(batch, queries, dtype=torch.bool)
        is_aligned = queries == keys or self.rule.lookahead is not None or self.mask is not None
        if first < 0 or not is_aligned or (queries == 1 and keys > 1):
            return is_real

        def of_own_key(pairs: Tensor) -> Tensor:
            return pairs.detach().expand(batch, -1, queries, keys).diagonal(first, 2, 3).cpu()

        if mask is not None:
            is_real &= of_own_key(mask).any(1)
        if self.bias is not None:
            is_real &= ~(of_own_key(self.bias) <= _LOW_ENOUGH_TO_PAD).all(1)
        # A mask that hides each query's own key, and yet not all keys, is not about padding.
        return is_real | ~is_real.any(1, keepdim=True)


def _leaves_out_causal_masks(module: Any, implementation: str) -> bool:
    if implementation == "attnscope":
        return runs_on_sdpa(type(module).__module__)
    return implementation == "sdpa"


@cache
def runs_on_sdpa(module_name: str) -> bool:
    """Whether the models of this Python module say, in `is_causal`, what an absent mask means."""
    own: list[Any] = [x for x in vars(sys.modules[module_name]).values() if isinstance(x, type)]
    models = [x for x in own if x.__module__ == module_name and hasattr(x, "_supports_sdpa")]
    return not models or any(model._supports_sdpa for model in models)


def _describe(
    mask: Any, heads: int, queries: int, keys: int
) -> tuple[Rule, Tensor | None, Tensor | None]:
    """A rule, a mask and a bias that together do what this mask does."""
    if not isinstance(mask, Tensor):  # FlexAttention's BlockMask
        from torch.nn.attention.flex_attention import create_mask

        batch, own_heads = mask.shape[:2]
        device = mask.kv_indices.device
        mask = create_mask(mask.mask_mod, batch, min(own_heads, heads), queries, keys, device)
    mask = mask[(None,) * (4 - mask.ndim)][..., :keys]
    no_rule = Rule(keys - queries)
    if mask.requires_grad:
        return no_rule, None, mask
    whole = mask.expand(-1, -1, queries, keys)
    step = max(1, _BLOCK_ELEMENTS // max(1, whole[:, :, :1].numel()))
    blocks = [range(start, min(start + step, queries)) for start in range(0, queries, step)]
    if whole.numel() and (rule := find_rule(lambda x: whole[:, :, x.start : x.stop], blocks, keys)):
        return rule, None, None
    visible = as_visible(mask)
    return (no_rule, None, mask) if visible is None else (no_rule, visible, None)


def _rule_of_flash(
    real_keys: Tensor | None, queries: int, keys: int, is_causal: bool, options: dict[str, Any]
) -> Rule:
    """FlashAttention takes only the padding as a tensor."""
    positions = options.get("position_ids")
    restarts = positions is not None and real_keys is None and (positions.diff() < 0).any()
    if restarts or options.get("cu_seq_lens_q") is not None:
        raise ValueError('attnscope cannot watch packed sequences on FlashAttention; use "sdpa"')
    if real_keys is not None:
        given = real_keys.shape[-1]
        real_keys = torch.nn.functional.pad(real_keys.bool(), (0, max(keys - given, 0)))[:, -keys:]
        keys = min(keys, given)
    window = options.get("sliding_window")
    lookahead = 0 if is_causal else None if window is None else window - 1
    return Rule(keys - queries, lookahead, window, real_keys)

"""A drop-in for PyTorch's fused attention."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._calls import attention
from ._request import BackendName

#: Beside a bias this low, f32 keeps nothing of a score.
_SWAMPING = -1e8


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    backend: BackendName = "auto",
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on attnscope's kernels."""
    if min(query.ndim, key.ndim, value.ndim) < (3 if enable_gqa else 2):
        raise ValueError("`query`, `key` and `value`: found too few axes, expected `[..., N, D]`")
    query, key, value = as_autocast_would(query, key, value)
    if materialize := getattr(attn_mask, "_materialize", None):  # a CausalBias
        attn_mask = materialize(query.device)

    # The kernels take one axis of sequences and one of heads.
    own = 3 if enable_gqa else 2
    try:
        outer = torch.broadcast_shapes(*(x.shape[:-own] for x in (query, key, value)))
    except RuntimeError:
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        hint = "" if enable_gqa else ", or `enable_gqa=True` for fewer heads of keys"
        raise ValueError(f"found shapes {shapes}, expected ones that broadcast{hint}") from None
    q, k, v = (x.expand(*outer, *x.shape[-own:]) for x in (query, key, value))
    if enable_gqa and k.shape[-3] != v.shape[-3]:
        heads = math.lcm(k.shape[-3], v.shape[-3])
        k, v = (x.repeat_interleave(heads // x.shape[-3], dim=-3) for x in (k, v))
    shape = (*q.shape[:-1], v.shape[-1])
    mask = bias = None
    if attn_mask is not None:
        if q.ndim > 4 and math.prod(attn_mask.shape[:-3]) > 1:
            attn_mask = attn_mask.expand(*q.shape[:-3], *attn_mask.shape[-3:])
        attn_mask = _with_four_axes(attn_mask)
    q, k, v = map(_with_four_axes, (q, k, v))
    if attn_mask is not None and attn_mask.is_floating_point():
        q, bias = _without_lowest_rows(q, attn_mask)
    else:
        mask = attn_mask

    drops_all = dropout_p == 1
    out = attention(
        q,
        k,
        v,
        mask=mask,
        bias=bias,
        causal=is_causal,
        query_offset=0,
        scale=scale,
        dropout=0.0 if drops_all else dropout_p,
        stats="none",
        backend=backend,
    ).out.reshape(shape)
    return out * 0 if drops_all else out


def as_autocast_would(*tensors: Tensor) -> list[Tensor]:
    """In the type that PyTorch's own attention would run in."""
    device = tensors[0].device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return list(tensors)
    dtype = torch.get_autocast_dtype(device)
    return [x if x.dtype == torch.float64 else x.to(dtype) for x in tensors]


def _with_four_axes(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -4) if tensor.ndim > 4 else tensor[(None,) * (4 - tensor.ndim)]


def _without_lowest_rows(q: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The kernels take a very low bias to hide its key. In PyTorch only -inf does, so that a row
    with nothing higher still spreads its weight."""
    if bias.numel() == 0:
        return q, bias
    highest = bias.detach().amax(-1, keepdim=True)
    is_low = (highest <= max(_SWAMPING, torch.finfo(bias.dtype).min)) & highest.isfinite()
    if not is_low.any():
        return q, bias
    is_swamped = is_low & (highest.float() <= _SWAMPING)
    # The scores become 0, but keep their gradient to `q`.
    return torch.where(is_swamped, q - q.detach(), q), torch.where(is_low, bias - highest, bias)

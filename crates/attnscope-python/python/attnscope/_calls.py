"""Attention, softmax and the measures."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ._arrays import Array, is_torch
from ._request import BackendName, Keywords, Request
from ._result import Result

if TYPE_CHECKING:
    from typing_extensions import Unpack


def attention(q: Array, k: Array, v: Array | None = None, **keywords: Unpack[Keywords]) -> Result:
    """Attention with its statistics, or without `v` the statistics alone.

    `q` is `[B, H, Nq, D]`, `k` is `[B, Hkv, Nk, D]` and `v` is `[B, Hkv, Nk, Dv]`; `B`, or `B` and
    `H`, may be left out. `stats` is the entropy unless it is given. Under torch, `out`, `entropy`
    and `lse` are differentiable.
    """
    return _run(Request.parse({"q": q, "k": k, "v": v}, keywords))


def softmax(scores: Array, **keywords: Unpack[Keywords]) -> Result:
    """A masked softmax of `[..., Nq, Nk]` scores, as `weights`, with its statistics.

    Under torch, `weights`, `entropy` and `lse` are differentiable.
    """
    return _run(Request.parse({"scores": scores}, keywords))


def row_entropy(weights: Array, *, backend: BackendName = "auto") -> Array:
    """The entropy of each row of given weights. It is not differentiable."""
    request = Request.parse({"weights": weights}, {"backend": backend, "stats": "none"})
    return request.run()[0]["entropy"]


def pooled_weights(
    q: Array, k: Array, rows: int, columns: int, **keywords: Unpack[Keywords]
) -> Array:
    """Each head's weights as a picture of at most `rows` by `columns`, with no N x N memory."""
    if min(rows, columns) < 1:
        raise ValueError(f"`rows` and `columns`: found {rows} and {columns}, expected at least 1")
    request = Request.parse({"q": q, "k": k}, keywords)
    found = request.backend.pooled_weights(request.attention(), request.arrays(), (rows, columns))
    return request.kind().result("weights", found)


def total_variation(
    q: Array, k: Array, changed: Mapping[str, Any], **keywords: Unpack[Keywords]
) -> Array:
    """The share of each row's weight that moves under the options in `changed`."""
    request = Request.parse({"q": q, "k": k}, keywords)
    other = replace(request, options={**request.options, **changed}).attention()
    found = request.backend.total_variation(request.attention(), request.arrays(), other)
    return request.kind().result("total_variation", found)


def _run(request: Request) -> Result:
    solved, unreached = {}, 0
    if (target := request.options.pop("target_entropy", None)) is not None:
        search = request.backend.solve_temperature
        temperature, unreached = search(request.attention(), request.arrays(), target)
        solved["temperature"] = request.kind().result("temperature", temperature)
        request.tensors.update(solved)
    if any(map(is_torch, request.tensors.values())):
        from ._autograd import run

        arrays, backend, kernel = run(request)
    else:
        arrays, backend, kernel = request.run()
    result = Result({**arrays, **solved}, backend, kernel)
    result.unreached = unreached
    return result

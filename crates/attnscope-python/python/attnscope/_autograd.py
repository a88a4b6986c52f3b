"""Joins a call to PyTorch's autograd."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.autograd.forward_ad import unpack_dual

from ._arrays import Array, is_torch
from ._request import Request

_WHOLE_NUMBERS = ("argmax", "top_keys", "visible_keys", "visible_queries")


@torch.compiler.disable
def run(request: Request) -> tuple[dict[str, Array], str, str]:
    """As `Request.run`."""
    tensors = list(filter(is_torch, request.tensors.values()))
    # Either would take the results for constants.
    if torch.jit.is_tracing() or any(unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError("attnscope has no forward-mode gradients, and cannot be traced")
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return request.run()
    described: list[Any] = []
    results = _Differentiable.apply(request, described, *request.tensors.values())
    names, backend, kernel = described
    return dict(zip(names, results, strict=True)), backend, kernel


class _Differentiable(torch.autograd.Function):
    """It saves only its inputs, and the backward pass makes the weights again."""

    @staticmethod
    def forward(ctx: Any, request: Request, described: list[Any], *inputs: Array) -> Any:
        results, backend, kernel = request.run()
        described += [list(results), backend, kernel]
        ctx.mark_non_differentiable(*(x for name, x in results.items() if name in _WHOLE_NUMBERS))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*filter(is_torch, inputs))
        # Autograd cannot tell whether other arrays change before the backward pass.
        rest = {name: None if is_torch(x) else np.array(x) for name, x in request.tensors.items()}
        ctx.request, ctx.results = replace(request, tensors=rest), list(results)
        return tuple(results.values())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: Array) -> Any:
        request, saved = ctx.request, iter(ctx.saved_tensors)
        inputs = {name: next(saved) if x is None else x for name, x in request.tensors.items()}
        given = zip(ctx.results, incoming, strict=True)
        gradients = {f"d_{name}": gradient for name, gradient in given if gradient is not None}
        main = "weights" if "scores" in inputs else "out"
        if others := gradients.keys() - {f"d_{main}", "d_entropy", "d_lse"}:
            raise NotImplementedError(
                f"attnscope differentiates `{main}`, `entropy` and `lse`, but not "
                f"`{min(others)[2:]}`; detach it, or use eager attention"
            )
        if not gradients:
            return (None,) * (2 + len(inputs))
        needs = zip(inputs, ctx.needs_input_grad[2:], strict=True)
        needed = [name for name, is_needed in needs if is_needed]
        reads = (step[2][0] for step in request.score_steps if step[0] == "read_real")
        on_request = {"bias", "alibi", *(f"table_{int(number)}" for number in reads)}
        asked = ",".join(name for name in needed if name in on_request) or "none"
        options = {**request.options, "stats": "none", "top": None, "gradients": asked}
        found = replace(request, options=options, tensors={**inputs, **gradients}).run()[0]

        def of(name: str) -> Array | None:
            gradient = found.get(f"d_{name}") if name in needed else None
            return None if gradient is None else gradient.to(inputs[name].device)

        return None, None, *map(of, inputs)

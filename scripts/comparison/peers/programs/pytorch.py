"""Checks and times PyTorch on one shape. Its first arguments are fused|eager and cuda|cpu."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...peer import Timing, Unsupported
from .harness import median_ms, report
from .problem import Array, Problem

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

#: Returns the output, and each row's entropy or None.
Call = Callable[[], tuple[Array, Array]]


def _cuda_device(adapter: str) -> Any:
    if not torch.cuda.is_available():
        raise Unsupported("PyTorch finds no CUDA device")
    for index in range(torch.cuda.device_count()):
        if torch.cuda.get_device_name(index) in adapter:
            return torch.device("cuda", index)
    raise Unsupported(f"attnscope ran on '{adapter}', which is not one of the CUDA devices")


def _visible(problem: Problem, device: Any) -> Array:
    queries, keys = (torch.arange(n, device=device) for n in (problem.queries, problem.keys))
    return problem.visible(queries[:, None], keys)


def _weights(problem: Problem, device: Any) -> Callable[[Array], Array]:
    if not problem.hides_keys:
        return lambda scores: scores.softmax(-1)
    hidden = ~_visible(problem, device)
    # In place, to spare a copy. Hiding the same scores again changes nothing.
    return lambda scores: scores.masked_fill_(hidden, -torch.inf).softmax(-1)


def _fused(problem: Problem, inputs: Sequence[Array]) -> Call:
    device = inputs[0].device
    if problem.operation == "softmax":
        weights = _weights(problem, device)
        return lambda: (weights(inputs[0]), None)
    causal = problem.is_plain_causal
    mask = _visible(problem, device) if problem.hides_keys and not causal else None
    attention = torch.nn.functional.scaled_dot_product_attention
    return lambda: (attention(*inputs, attn_mask=mask, is_causal=causal), None)


def _entropy(p: Array) -> Array:
    # Each device gets the fastest form: `entr` is one kernel on CUDA, but slow on the CPU.
    if p.is_cuda:
        return torch.special.entr(p).sum(-1, dtype=torch.float32)
    clamped = p.clamp_min(torch.finfo(p.dtype).tiny)
    terms = clamped.log() * p if p.requires_grad else clamped.log_().mul_(p)
    return -terms.sum(-1, dtype=torch.float32)


def _eager(problem: Problem, inputs: Sequence[Array]) -> Call:
    weights = _weights(problem, inputs[0].device)

    def call() -> tuple[Array, Array]:
        if problem.operation == "softmax":
            out = p = weights(inputs[0])
        else:
            q, k, v = inputs
            p = weights((q * problem.dim**-0.5) @ k.mT)
            out = p @ v
        return out, _entropy(p)

    return call


def _with_backward(forward: Call, inputs: Sequence[Array]) -> Call:
    """From random gradients of all that the forward pass gives."""
    for tensor in inputs:
        tensor.requires_grad_()
    incoming = [torch.randn_like(result) for result in forward() if result is not None]

    def call() -> tuple[Array, Array]:
        out, entropy = forward()
        torch.autograd.grad([out, entropy][: len(incoming)], inputs, incoming)
        return out.detach(), entropy

    return call


def _check(problem: Problem, stored: Sequence[Array], out: Array, entropy: Array) -> None:
    for index, expected, expected_entropy in problem.samples(stored):
        problem.check(f"row {index}", out[index].float().cpu().numpy(), expected)
        if entropy is not None:
            found = entropy[index].item()
            problem.check(f"entropy {index}", found, expected_entropy, least_scale=1)


def _measure(route: str, kind: str, problem: Problem) -> Timing:
    device = _cuda_device(problem.adapter) if kind == "cuda" else torch.device(kind)
    if kind == "cpu":
        # Left to itself it uses at most one thread for each physical core.
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    # Otherwise f32 products may be rounded to TF32.
    torch.set_float32_matmul_precision("highest")
    rounded = [torch.from_numpy(array).to(DTYPES[problem.dtype]) for array in problem.inputs()]
    stored = [tensor.float().numpy() for tensor in rounded]
    try:
        inputs = [tensor.to(device) for tensor in rounded]
        call = {"fused": _fused, "eager": _eager}[route](problem, inputs)
        if problem.operation == "forward+backward":
            call = _with_backward(call, inputs)
        _check(problem, stored, *call())
        wait = (lambda: torch.cuda.synchronize(device)) if kind == "cuda" else (lambda: None)
        ms = median_ms(lambda: (call(), wait()))
    except torch.cuda.OutOfMemoryError:
        raise Unsupported("out of device memory") from None
    entropy = ", with entropy" if route == "eager" else ""
    threads = f" (threads: {torch.get_num_threads()})" if kind == "cpu" else ""
    return Timing(ms, f"PyTorch {torch.__version__} on {kind}{threads}{entropy}")


if __name__ == "__main__":
    sys.exit(report(lambda: _measure(sys.argv[1], sys.argv[2], Problem.parse(sys.argv[3:]))))

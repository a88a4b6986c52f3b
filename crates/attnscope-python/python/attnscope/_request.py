"""A call's keywords, sorted into options, tensors, functions and a backend."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeAlias, TypedDict

import numpy as np

from . import _native, functions
from ._arrays import Array, Kind, is_torch, to_native
from ._tracing import Step, Tracer

BackendName: TypeAlias = Literal["auto", "gpu", "cpu", "reference"]
_TENSORS = frozenset(_native.TENSORS)


class Keywords(TypedDict, total=False):
    """The command line's flags and tensors, with underscores. None leaves one out."""

    causal: bool
    lookahead: int | None
    window: int | None
    keep_first: int | None
    query_offset: int | None
    scale: float | None
    softcap: float | None
    temperature: float | Array | None
    target_entropy: float | None
    softmax1: bool
    stats: str | Iterable[str] | None
    prefix: int | None
    top: int | None
    dropout: float | None
    seed: int | None
    gradients: str | Iterable[str] | None
    score_mod: Callable[..., functions.Value] | None
    mask_mod: Callable[..., functions.Value] | None
    mask: Array | None
    bias: Array | None
    sink: Array | None
    alibi: Array | None
    key_lengths: Array | None
    query_lengths: Array | None
    query_starts: Array | None
    key_starts: Array | None
    page_table: Array | None
    k_scale: Array | None
    v_scale: Array | None
    d_out: Array | None
    d_weights: Array | None
    d_entropy: Array | None
    d_lse: Array | None
    backend: BackendName
    kernel: str | None
    simd: str | None
    no_matrices: bool


@cache
def _open(flags: tuple[str, ...]) -> _native.Backend:
    return _native.Backend(list(flags))


def take_backend(keywords: dict[str, Any]) -> _native.Backend:
    """Removes the keywords that choose one. Each is opened once."""
    names = [name for name in ("backend", "kernel", "simd") if name in keywords]
    flags = [f"--{name}={value}" for name in names if (value := keywords.pop(name)) is not None]
    flags += ["--no-matrices"] if keywords.pop("no_matrices", False) else []
    return _open(tuple(flag for flag in flags if flag != "--backend=auto"))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.note_fork)


def listed(names: str | Iterable[str]) -> str:
    """As a flag takes them."""
    return names if isinstance(names, str) else ",".join(names) or "none"


@dataclass
class Request:
    options: dict[str, Any]
    #: The main one comes first.
    tensors: dict[str, Array]
    score_steps: list[Step]
    mask_steps: list[Step]
    backend: _native.Backend

    @classmethod
    def parse(cls, main: Mapping[str, Array], keywords: Mapping[str, Any]) -> Request:
        if next(iter(main.values())) is None:
            raise TypeError(f"`{next(iter(main))}`: found None, expected an array")
        options = {name: value for name, value in {**main, **keywords}.items() if value is not None}
        backend, tracer = take_backend(options), Tracer()
        score = tracer.score(options.pop("score_mod")) if "score_mod" in options else []
        mask = tracer.mask(options.pop("mask_mod")) if "mask_mod" in options else []
        names = [name for name, value in options.items() if _is_tensor(name, value)]
        tensors = {name: options.pop(name) for name in names}
        tensors.update(tracer.tensors())
        for name in options.keys() & {"stats", "gradients"}:
            options[name] = listed(options[name])
        if options.get("dropout") and "seed" not in options and any(map(is_torch, main.values())):
            import torch

            options["seed"] = int(torch.randint(2**62, (), device="cpu"))
        return cls(options, tensors, score, mask, backend)

    def attention(self) -> _native.Attention:
        return _native.Attention(self.options, self.score_steps, self.mask_steps)

    def arrays(self) -> dict[str, Array]:
        return {name: to_native(name, tensor) for name, tensor in self.tensors.items()}

    def kind(self) -> Kind:
        return Kind.of(self.tensors.values())

    def run(self) -> tuple[dict[str, Array], str, str]:
        """The results, the backend and the kernel. Autograd does not see it."""
        arrays, backend, kernel = self.backend.run(self.attention(), self.arrays())
        kind = self.kind()
        return {name: kind.result(name, array) for name, array in arrays.items()}, backend, kernel


def _is_tensor(name: str, value: Any) -> bool:
    if name == "temperature":
        return is_torch(value) or np.ndim(value) > 0
    return name in _TENSORS and name != "seed" and not name.startswith("table_")

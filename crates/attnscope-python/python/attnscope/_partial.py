"""Attention over part of the keys, and joining the parts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from . import _native
from ._arrays import Array, Kind
from ._request import Keywords, Request
from ._result import Result

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Partial:
    """Attention over some of the keys, from `partial` or `merge`."""

    _part: _native.Partial = field(repr=False)
    _backend: _native.Backend = field(repr=False)
    _kind: Kind = field(repr=False)

    @property
    def keys(self) -> list[range]:
        """Those that it covers."""
        return [range(*ends) for ends in self._part.keys()]  # noqa: SIM118

    def to_bytes(self) -> bytes:
        """For another process that has the same version, and a part of the same call."""
        return self._part.to_bytes()

    def other_from_bytes(self, message: bytes) -> Partial:
        """Another part of this one's call, from its `to_bytes`."""
        return replace(self, _part=self._part.other_from_bytes(message))

    def __reduce__(self) -> str:
        raise TypeError("send a Partial with `attnscope.distributed.gather`, or as `to_bytes()`")


def partial(
    q: Array,
    k: Array,
    v: Array | None = None,
    *,
    first_key: int,
    total_keys: int,
    **keywords: Unpack[Keywords],
) -> Partial:
    """Attention over the keys from `first_key` on, of `total_keys`. It is not differentiable."""
    if min(first_key, total_keys) < 0:
        raise ValueError("`first_key` and `total_keys`: found one below 0, expected counts of keys")
    if keywords.get("dropout") and keywords.get("seed") is None:
        raise ValueError("`seed`: found none, expected one that all parts with `dropout` share")
    request = Request.parse({"q": q, "k": k, "v": v}, keywords)
    part = request.backend.partial(request.attention(), request.arrays(), first_key, total_keys)
    return Partial(part, request.backend, request.kind())


def merge(partials: Iterable[Partial]) -> Partial:
    """Joins parts over different keys into one."""
    first, parts = _unpack(partials)
    return replace(first, _part=first._backend.merge(parts))


def finish(partials: Partial | Iterable[Partial]) -> Result:
    """The call's results, from parts that cover all its keys."""
    first, parts = _unpack([partials] if isinstance(partials, Partial) else partials)
    arrays, backend, kernel = first._backend.finish(parts)
    return Result(
        {name: first._kind.result(name, x) for name, x in arrays.items()}, backend, kernel
    )


def _unpack(partials: Iterable[Partial]) -> tuple[Partial, list[_native.Partial]]:
    partials = list(partials)
    if not partials:
        raise ValueError("`partials`: found none, expected at least one")
    return partials[0], [each._part for each in partials]

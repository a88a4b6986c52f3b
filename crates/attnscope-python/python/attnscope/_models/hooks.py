"""Comes between a model's attention layers and the function that they would call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

#: It takes a layer's own attention function, and then that function's arguments.
Interceptor = Callable[..., Any]

_lock = threading.Lock()
_interceptors: list[tuple[frozenset[int], Interceptor]] = []
_get_interface: Any = None


@contextmanager
def intercepting(model: Any, interceptor: Interceptor) -> Iterator[None]:
    """For this model's layers alone, whatever its `attn_implementation`."""
    from transformers import AttentionInterface

    global _get_interface
    entry = (frozenset(map(id, model.modules())), interceptor)
    with _lock:
        # A layer passes its eager function to this method, and keeps it nowhere else.
        if not _interceptors:
            _get_interface = AttentionInterface.get_interface
            AttentionInterface.get_interface = _get_intercepted
        _interceptors.append(entry)
    try:
        yield
    finally:
        with _lock:
            _interceptors.remove(entry)
            if not _interceptors:
                AttentionInterface.get_interface = _get_interface


def _get_intercepted(*arguments: Any, **named: Any) -> Callable[..., Any]:
    own = _get_interface(*arguments, **named)

    def attend(module: Any, *arguments: Any, **named: Any) -> Any:
        function = own
        for modules, interceptor in list(_interceptors):
            if id(module) in modules:
                function = partial(interceptor, function)
        return function(module, *arguments, **named)

    return attend

"""Fused attention that also returns entropy and other statistics. See docs/python.md."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import distributed as distributed
    from . import functions as functions
    from . import torch as torch
    from . import transformers as transformers
    from ._calls import attention as attention
    from ._calls import pooled_weights as pooled_weights
    from ._calls import row_entropy as row_entropy
    from ._calls import softmax as softmax
    from ._calls import total_variation as total_variation
    from ._monitor import Alert as Alert
    from ._monitor import Monitor as Monitor
    from ._partial import Partial as Partial
    from ._partial import finish as finish
    from ._partial import merge as merge
    from ._partial import partial as partial
    from ._report import Report as Report
    from ._report import report as report
    from ._result import Result as Result
    from ._scope import Scope as Scope
    from ._watch import watch as watch
    from .functions import table as table

    __version__: str

# Names load on first use. So PyTorch loads only for those who use it, and scripts/capture.py can
# import `_models` from a checkout that has no native module.
_NAMES = {
    "_calls": ["attention", "pooled_weights", "row_entropy", "softmax", "total_variation"],
    "_monitor": ["Alert", "Monitor"],
    "_partial": ["Partial", "finish", "merge", "partial"],
    "_report": ["Report", "report"],
    "_result": ["Result"],
    "_scope": ["Scope"],
    "_watch": ["watch"],
    "functions": ["table"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
_MODULES = ["distributed", "functions", "torch", "transformers"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return import_module(f".{name}", __name__)
        if name == "__version__":
            return import_module("._native", __name__).VERSION
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*_HOMES, *_MODULES]

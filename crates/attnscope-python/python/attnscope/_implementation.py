"""The attention function and the mask function behind `attn_implementation="attnscope"`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers.masking_utils import eager_mask, sdpa_mask

from ._calls import attention
from ._models.layer import FINDINGS, LayerCall, runs_on_sdpa
from ._result import Result
from .torch import as_autocast_would

NAME = "attnscope"


def attend(module: Any, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    call = LayerCall.read(module, *arguments, implementation=NAME, **options)
    return attend_with(call, [], options)[0]


def attend_with(
    call: LayerCall, stats: Sequence[str], options: dict[str, Any]
) -> tuple[tuple[Tensor, Tensor | None], Result]:
    """What the layer takes from its attention function, and statistics from the same pass."""
    gives_weights = bool(options.get("output_attentions"))
    keywords = {**call.options(), **call.tensors(), "dropout": call.dropout}
    stats = [*stats, "weights"] if gives_weights else stats
    result = attention(*as_autocast_would(call.q, call.k, call.v), stats=stats, **keywords)
    out = result.out.transpose(1, 2).contiguous()
    return (out, result.weights.to(out.dtype) if gives_weights else None), result


def make_mask(*arguments: Any, **options: Any) -> Tensor | None:
    config = options.get("config")
    module_name = type(config).__module__.replace(".configuration_", ".modeling_")
    is_known = ".modeling_" in module_name and module_name in sys.modules
    # transformers lets such a model take any name, and it would then misread the mask.
    if is_known and not hasattr(sys.modules[module_name], "ALL_ATTENTION_FUNCTIONS"):
        raise ValueError(
            f"{config.model_type} does not use transformers' attention interface, "  # type: ignore[union-attr]
            f'so it cannot run with attn_implementation="{NAME}"'
        )
    make = eager_mask if is_known and not runs_on_sdpa(module_name) else sdpa_mask
    if (mask := make(*arguments, **options)) is not None:
        setattr(mask, FINDINGS, {})
    return mask

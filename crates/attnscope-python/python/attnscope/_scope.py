"""What `watch` has collected."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

from . import _native
from ._arrays import Array
from ._collected import Layer, join
from ._kept import as_one_batch
from ._models.tokens import has_vocabulary, token_names
from ._report import Report
from ._request import Request, take_backend


@dataclass(repr=False, eq=False)
class Scope:
    """Statistics of a model's attention layers. It shows as its report in a notebook.

    Each statistic that was asked for is an attribute, such as `entropy`: a NumPy array whose first
    axes are `[layers, B, H]`. It is NaN or -1 where a batch or a layer is shorter than the longest.
    """

    _stats: list[str]
    _settings: dict[str, Any]
    _model_name: str | None
    _tokenizer: Any
    _layers: dict[tuple[int, int], Layer] = field(default_factory=dict)
    #: Those of the first sequence, by the kind of layer whose keys they are.
    _token_ids: dict[str, list[int]] = field(default_factory=dict)
    #: Which of them this shows, if not all.
    _chosen: set[tuple[int, int]] | None = None
    _arrays: dict[str, Array] = field(default_factory=dict)

    @property
    def layers(self) -> list[str]:
        """The name of each layer's module, in the order of the arrays' first axis."""
        return [layer.name for layer in self._each_layer()]

    @property
    def real(self) -> Array:
        """`[layers, B, Nq]`, and false for a query that is padding."""
        if not self._stats:
            raise ValueError("no array was collected, since `stats` is empty")
        return join(self._each_layer(), "real")[:, :, 0]

    def __getattr__(self, name: str) -> Array:
        stats = vars(self).get("_stats", [])
        if name not in stats:
            given = ", ".join(stats) or "no array"
            raise AttributeError(f"there is no `{name}`: `stats` asked for {given}")
        if name not in self._arrays:
            self._arrays[name] = join(self._each_layer(), name)
        return self._arrays[name]

    def heads(self) -> list[dict[str, Any]]:
        """A dict for each layer and head, which sums up its real queries in all batches."""
        return [
            {"layer": number, "name": layer.name, "kind": layer.kind, "head": head, **summary}
            for number, layer in self._numbered()
            for head, summary in enumerate(layer.totals.summaries())
        ]

    def select(self, which: str) -> Scope:
        """The layers that are "encoder", "decoder" or "cross", or have this in their names."""
        layers = self._each_layer()
        chosen = {x.place for x in layers if x.kind == which}
        chosen = chosen or {x.place for x in layers if which in x.name}
        if not chosen:
            raise ValueError(f"no layer is of the kind {which!r} or has it in its name")
        return replace(self, _chosen=chosen, _arrays={})

    def report(
        self,
        path: str | PathLike[str] | None = None,
        *,
        window: int | None = None,
        keep_first: int | None = None,
    ) -> Report:
        """Measures the report, and writes its page to any `path`.

        `window` and `keep_first` describe the smaller cache that each layer is compared with.
        """
        numbered = [(number, layer) for number, layer in self._numbered() if layer.kept.batches]
        if not numbered:
            raise ValueError("no tensors were kept for a report: `report_memory` is 0")

        def form(layer: Layer) -> object:
            return layer.kind, layer.kept.shape

        first = numbered[0][1]
        shown = [(number, layer) for number, layer in numbered if form(layer) == form(first)]
        keywords, batches, is_cut = as_one_batch([layer.kept for _, layer in shown])
        left_out = [
            len(shown) < len(numbered) and f"the layers unlike {first.name}; see `select`",
            first.batches > len(batches) and f"all but {len(batches)} of {first.batches} batches",
            is_cut and "some of the generated tokens",
        ]
        for what in filter(None, left_out):
            warnings.warn(f"the report leaves out {what}", stacklevel=2)

        requests = [Request.parse({"q": x.pop("q")}, {**x, "backend": "cpu"}) for x in keywords]
        layers = [
            (number, layer.name, request.options, request.arrays())
            for (number, layer), request in zip(shown, requests, strict=True)
        ]
        names = (self._model_name, self._tokens(first.kind, keywords[0]["k"].shape[2]))
        settings = {**self._settings, "window": window, "keep_first": keep_first}
        backend = take_backend(settings)
        report = Report(_native.Report.of_layers(layers, names, settings, backend))
        if path is not None:
            report.save(path)
        return report

    def __repr__(self) -> str:
        return f"<attnscope.Scope of {len(self._chosen or self._layers)} layers>"

    def _repr_html_(self) -> str | None:
        has_tensors = any(layer.kept.batches for layer in self._layers.values())
        return self.report()._repr_html_() if has_tensors else None

    def _numbered(self) -> list[tuple[int, Layer]]:
        if not self._layers:
            raise ValueError(
                "no attention layer ran while the model was watched. Call the model inside the "
                "`with` block; its layers must use transformers' attention interface"
            )
        numbered = enumerate(self._layers[place] for place in sorted(self._layers))
        return [(at, x) for at, x in numbered if self._chosen is None or x.place in self._chosen]

    def _each_layer(self) -> list[Layer]:
        return [layer for _, layer in self._numbered()]

    def _tokens(self, kind: str, keys: int) -> list[str] | None:
        ids = self._token_ids.get(kind, [])[:keys]
        if not ids:
            return None
        tokenizer = self._tokenizer or _saved_tokenizer(self._model_name)
        names = token_names(tokenizer, ids) if tokenizer else [f"#{each}" for each in ids]
        return names + [""] * (keys - len(names))


def _saved_tokenizer(name: str | None) -> Any:
    """The model's own, if it is on this machine."""
    from transformers import AutoTokenizer

    try:
        found = AutoTokenizer.from_pretrained(name, local_files_only=True, trust_remote_code=False)
    except Exception:  # transformers has many kinds of error for a missing file
        return None
    return found if has_vocabulary(found) else None

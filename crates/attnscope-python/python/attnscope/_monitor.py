"""The collapse monitor on a live model."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _native
from ._request import BackendName
from ._scope import Scope
from ._watch import watch

_log = logging.getLogger("attnscope")


@dataclass(frozen=True)
class Alert:
    """The start of an episode in one head. It prints as a line for a log."""

    step: int
    layer: int
    head: int
    #: "fall", "saturated", "uniform" or "non_finite".
    kind: str
    text: str

    def __str__(self) -> str:
        return self.text


class Monitor:
    """Watches a model at one training step in `every`, and warns of heads that collapse.

    Other keywords are the thresholds in docs/collapse.md. Alerts go to the logger "attnscope".
    """

    def __init__(
        self,
        model: Any,
        every: int = 20,
        *,
        across_ranks: bool = True,
        backend: BackendName = "auto",
        **thresholds: float,
    ) -> None:
        if every < 1:
            raise ValueError(f"`every`: found {every}, expected at least 1")
        self._model, self._every = model, every
        self._across_ranks, self._backend = across_ranks, backend
        self._monitor = _native.Monitor(thresholds)
        self._numbers: dict[tuple[int, int], int] = {}
        #: The name of each layer, by the number that alerts give it.
        self.layers: list[str] = []
        self.alerts: list[Alert] = []
        #: The last step that was watched, and a few numbers about it for a log.
        self.last_step: int | None = None
        self.metrics: dict[str, float] = {}

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        """Goes around a step's forward passes. Steps that are not watched cost nothing."""
        if self.last_step is not None and 0 < step - self.last_step < self._every:
            yield
            return
        watching = watch(
            self._model, [], report_memory=0, across_ranks=self._across_ranks, backend=self._backend
        )
        with watching as scope:
            yield
        self._observe(step, scope)

    def to_csv(self) -> str:
        """Each head's history."""
        return self._monitor.to_csv()

    def to_svg(self) -> str:
        """A plot of each head's entropy share by step."""
        return self._monitor.to_svg()

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def _observe(self, step: int, scope: Scope) -> None:
        heads, alerts = [head for head in scope.heads() if head["queries"]], []
        for layer in scope._each_layer():
            # A layer that LayerDrop skips must not shift the others' numbers.
            number = self._numbers.setdefault(layer.place, len(self._numbers))
            self.layers[number : number + 1] = [layer.name]
            found = self._monitor.observe(step, number, layer.totals)
            alerts += [Alert(step, number, *alert) for alert in found]
        for alert in alerts:
            _log.warning("%s", alert)
        self.alerts += alerts
        self.last_step = step

        def of(field: str) -> Any:
            return np.array([head[field] for head in heads] or [np.nan])

        self.metrics = {
            "attention/mean_entropy": float(of("mean_entropy").mean()),
            "attention/mean_entropy_share": float(of("entropy_share").mean()),
            "attention/least_entropy_share": float(of("entropy_share").min()),
            "attention/max_logit": float(of("max_logit").max()),
            "attention/alerts": len(self.alerts),
        }

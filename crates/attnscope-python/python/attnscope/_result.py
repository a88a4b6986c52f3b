"""What a call returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ._arrays import Array


class Result(Mapping[str, Array]):
    """A call's results by name, as attributes or items: `out`, the statistics and any gradients.

    They are NumPy arrays, or torch tensors if any went in.
    """

    out: Array
    entropy: Array
    lse: Array
    max_weight: Array
    max_logit: Array
    argmax: Array
    sink_mass: Array
    prefix_mass: Array
    visible_keys: Array
    mean_distance: Array
    weights: Array
    key_mass: Array
    visible_queries: Array
    head_summary: Array
    width_by_position: Array
    top_keys: Array
    top_weights: Array
    #: Each row's, with `target_entropy`.
    temperature: Array

    def __init__(self, arrays: dict[str, Array], backend: str, kernel: str) -> None:
        self._arrays = arrays
        #: "cpu", "gpu" or "reference".
        self.backend = backend
        self.kernel = kernel
        #: How many rows could not reach `target_entropy`.
        self.unreached = 0

    def __getattr__(self, name: str) -> Array:
        arrays = vars(self).get("_arrays", {})
        if name not in arrays:
            given = ", ".join(arrays) or "nothing"
            raise AttributeError(f"the call gave no `{name}`, only {given}; `stats` asks for more")
        return arrays[name]

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in self.items())
        return f"<attnscope.Result on {self.backend}: {shapes}>"

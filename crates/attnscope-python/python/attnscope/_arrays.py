"""NumPy's arrays and PyTorch's tensors, to and from the arrays that the native module takes."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

#: A NumPy array or a torch tensor.
Array: TypeAlias = Any

#: NumPy lacks these types, so their bits go as unsigned integers.
_BITS = {"bfloat16": np.uint16, "float8_e4m3fn": np.uint8}
_TAKEN_AS_THEY_ARE = frozenset(map(np.dtype, ["f4", "f2", "?", "i4", "i1"]))


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def type_name(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.")


def to_native(name: str, value: Any) -> Array:
    """It shares the memory of any array on the CPU whose type the kernels read."""
    if is_torch(value):
        if bits := _BITS.get(type_name(value)):
            signed = {1: "int8", 2: "int16"}[value.element_size()]
            value = value.detach().view(getattr(sys.modules["torch"], signed))
            return value.numpy(force=True).view(bits)
        value = value.numpy(force=True)
    array = np.asarray(value)
    if not array.flags.aligned:
        array = array.copy()
    if array.dtype in _TAKEN_AS_THEY_ARE:
        return array
    if bits := _BITS.get(type_name(array)):
        return array.view(bits)
    if array.dtype.kind == "f":
        return array.astype(np.float16 if array.itemsize == 2 else np.float32)
    if array.dtype.kind not in "iu":
        raise TypeError(f"`{name}`: found {array.dtype}, expected an array of numbers")
    narrow = array.astype(np.int32)
    if (narrow != array).any():
        raise ValueError(f"`{name}`: found an integer that does not fit in 32 bits")
    return narrow


@dataclass(frozen=True)
class Kind:
    """What a call's results are turned into."""

    #: None for NumPy.
    device: Any
    #: That of the first tensor, which `out` has too.
    dtype: Any
    #: NumPy has one only where a package such as ml_dtypes adds it.
    bfloat16: Any

    @classmethod
    def of(cls, tensors: Iterable[Any]) -> Kind:
        tensors = list(tensors)
        device = next((tensor.device for tensor in tensors if is_torch(tensor)), None)
        halves = (x.dtype for x in tensors if device is None and _is_bfloat16(x))
        return cls(device, getattr(tensors[0], "dtype", None), next(halves, None))

    def result(self, name: str, array: Array) -> Array:
        if name == "out" and str(self.dtype).endswith("float64"):
            array = array.astype(np.float64)
        if self.device is None:
            return array.view(self.bfloat16) if array.dtype == np.uint16 else array
        torch = sys.modules["torch"]
        if array.dtype == np.uint16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self.device)
        return torch.from_numpy(array).to(self.device)


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.itemsize == 2 and type_name(value) == "bfloat16"

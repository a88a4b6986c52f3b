"""What a `score_mod` or a `mask_mod` is written with.

The function is called once, on symbols, and the kernels run what it did to them. NumPy's and
PyTorch's functions of these names work on symbols too.
"""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias

import numpy as np

from ._arrays import Array, is_torch, type_name

Kind: TypeAlias = Literal["bool", "int", "real"]
Value: TypeAlias = "Symbol | bool | int | float"

#: What NumPy and PyTorch call the functions here, where that differs.
_OTHER_NAMES = {
    "absolute": "abs",
    "clip": "clamp",
    "min": "minimum",
    "max": "maximum",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
    "div": "truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
    "negative": "neg",
    "power": "pow",
    "logical_and": "and",
    "bitwise_and": "and",
    "logical_or": "or",
    "bitwise_or": "or",
    "logical_not": "invert",
}


class Symbol:
    """A score, an index or what is computed from them. It has Python's operators."""

    def __init__(self, kind: Kind, operation: str, *operands: Symbol, **details: Any) -> None:
        self.kind, self.operation, self.operands = kind, operation, operands
        self.numbers: list[float] = details.get("numbers", [])
        self.table: Table | None = details.get("table")

    def __add__(self, other: Value) -> Symbol:
        return _arithmetic("add", self, other)

    def __radd__(self, other: Value) -> Symbol:
        return _arithmetic("add", other, self)

    def __sub__(self, other: Value) -> Symbol:
        return _arithmetic("sub", self, other)

    def __rsub__(self, other: Value) -> Symbol:
        return _arithmetic("sub", other, self)

    def __mul__(self, other: Value) -> Symbol:
        return _arithmetic("mul", self, other)

    def __rmul__(self, other: Value) -> Symbol:
        return _arithmetic("mul", other, self)

    def __truediv__(self, other: Value) -> Symbol:
        return _arithmetic("div", self.float(), other)

    def __rtruediv__(self, other: Value) -> Symbol:
        return _arithmetic("div", other, self.float())

    def __floordiv__(self, other: Value) -> Symbol:
        return floor(_arithmetic("div", self, other))

    def __rfloordiv__(self, other: Value) -> Symbol:
        return symbol(other) // self

    def __mod__(self, other: Value) -> Symbol:
        a, b = _alike(self, other)
        return Symbol("int", "rem", a, b) if a.kind == "int" else a - a // b * b

    def __rmod__(self, other: Value) -> Symbol:
        return symbol(other) % self

    def __pow__(self, power: Value) -> Symbol:
        if not isinstance(power, Integral):
            return exp(log(self) * power)
        if power < 0:
            return 1 / self.float() ** -int(power)
        if power < 2:
            return self if power else symbol(1)
        half = self ** (int(power) // 2)
        return half * half * self if power % 2 else half * half

    def __rpow__(self, base: Value) -> Symbol:
        return exp(self * log(base))

    def __neg__(self) -> Symbol:
        return self * -1

    def __abs__(self) -> Symbol:
        return _arithmetic("abs", self)

    def __lt__(self, other: Value) -> Symbol:
        return Symbol("bool", "lt", *_alike(self, other))

    def __le__(self, other: Value) -> Symbol:
        return Symbol("bool", "le", *_alike(self, other))

    def __gt__(self, other: Value) -> Symbol:
        return symbol(other) < self

    def __ge__(self, other: Value) -> Symbol:
        return symbol(other) <= self

    def __eq__(self, other: Value) -> Symbol:  # type: ignore[override]
        return Symbol("bool", "eq", *_alike(self, other))

    def __ne__(self, other: Value) -> Symbol:  # type: ignore[override]
        return ~(self == other)

    def __and__(self, other: Value) -> Symbol:
        return Symbol("bool", "and", truth(self), truth(other))

    def __or__(self, other: Value) -> Symbol:
        return Symbol("bool", "or", truth(self), truth(other))

    def __xor__(self, other: Value) -> Symbol:
        return truth(self) != truth(other)

    def __invert__(self) -> Symbol:
        return Symbol("bool", "not", truth(self))

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __bool__(self) -> bool:
        raise TypeError(
            "a symbol has no value yet: use `where` for `if`, `&`, `|` and `~` for `and`, `or` and "
            "`not`, and `minimum` and `maximum` for `min` and `max`"
        )

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a symbol cannot index an array: wrap the array in `attnscope.table`")

    def __array_ufunc__(self, function: Any, _method: str, *operands: Any) -> Symbol:
        return _by_name(function.__name__, operands, {})

    def __array_function__(self, function: Any, _: Any, operands: Any, named: Any) -> Symbol:
        return _by_name(function.__name__, operands, named)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, operands: Any, named: Any = None) -> Any:
        if function.__name__ == "__getitem__":
            return table(operands[0])[operands[1]]
        return _by_name(function.__name__.strip("_"), operands, named or {})

    def abs(self) -> Symbol:
        return abs(self)

    def float(self) -> Symbol:
        """As an f32."""
        return self if self.kind == "real" else Symbol("real", "to_real", self)

    def int(self) -> Symbol:
        """As an i32, rounded towards 0."""
        return self if self.kind == "int" else Symbol("int", "to_int", self)


class Table:
    """An array that symbols can index, with an integer for each axis."""

    def __init__(self, values: Array, indices: tuple[Symbol, ...] = ()) -> None:
        self.values, self._indices = values, indices

    def __getitem__(self, index: Any) -> Any:
        shape, indices = self.values.shape, list(self._indices)
        for each in index if isinstance(index, tuple) else (index,):
            if len(indices) == len(shape):
                raise IndexError(f"a table of {len(shape)} axes takes no more indices")
            if isinstance(each, Integral) and each < 0:
                each = int(each) + shape[len(indices)]
            indices.append(_integer(each))
        if len(indices) < len(shape):
            return Table(self.values, tuple(indices))
        if "float" in type_name(self.values):
            return Symbol("real", "read_real", *indices or [symbol(0)], table=self)
        read = Symbol("int", "read_int", *indices or [symbol(0)], table=self)
        return read != 0 if type_name(self.values) == "bool" else read


def table(values: Array) -> Table:
    """Lets a function read an array of 1 to 4 axes. A computed index is clamped to its axis.

    The array is read at each call. Under torch it gets a gradient, if it needs one.
    """
    values = values if is_torch(values) else np.asarray(values)
    if not 1 <= values.ndim <= 4:
        raise ValueError(f"a table: found {values.ndim} axes, expected 1 to 4")
    return Table(values)


def symbol(value: Any) -> Symbol:
    """A number as a constant. A torch tensor with no axes is read as a table is."""
    if isinstance(value, Symbol):
        return value
    if isinstance(value, (np.ndarray, np.bool_)) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool):
        return symbol(int(value)) == 1
    if isinstance(value, Integral):
        if not -(2**31) <= int(value) < 2**31:
            raise ValueError(f"{value} does not fit in a function's 32-bit integers")
        return Symbol("int", "int", numbers=[int(value)])
    if isinstance(value, Real):
        return Symbol("real", "real", numbers=[float(value)])
    if is_torch(value) and value.ndim == 0:
        return symbol(Table(value)[()])
    if isinstance(value, Table):
        raise TypeError(f"a table of {value.values.ndim} axes needs an index for each")
    raise TypeError(f"found {type(value).__name__} in a function, expected a symbol or a number")


def truth(value: Value) -> Symbol:
    """The value, which must be a comparison or the like."""
    if (found := symbol(value)).kind != "bool":
        raise TypeError(
            "found a number, expected a comparison: `&` and `|` bind before `<` and `==`"
        )
    return found


def where(condition: Value, if_true: Value, if_false: Value) -> Symbol:
    """The value that is not chosen has no effect on the result or its gradient."""
    a, b = _alike(if_true, if_false)
    chosen = Symbol(a.kind, "where", truth(condition), a, b)
    return chosen != 0 if symbol(if_true).kind == symbol(if_false).kind == "bool" else chosen


def minimum(a: Value, b: Value) -> Symbol:
    return _arithmetic("min", a, b)


def maximum(a: Value, b: Value) -> Symbol:
    return _arithmetic("max", a, b)


def clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Symbol:
    raised = symbol(x) if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def exp(x: Value) -> Symbol:
    return Symbol("real", "exp", symbol(x).float())


def exp2(x: Value) -> Symbol:
    return exp(symbol(x) * math.log(2))


def log(x: Value) -> Symbol:
    return Symbol("real", "log", symbol(x).float())


def tanh(x: Value) -> Symbol:
    return Symbol("real", "tanh", symbol(x).float())


def sqrt(x: Value) -> Symbol:
    return Symbol("real", "sqrt", symbol(x).float())


def floor(x: Value) -> Symbol:
    x = symbol(x)
    return Symbol("real", "floor", x) if x.kind == "real" else x


def documents(ids: Table, b: Symbol, i: Symbol, j: Symbol) -> Symbol:
    """A query sees only its own document. `ids` has that of each token, `[B, N]`."""
    return symbol(ids[b, i]) == symbol(ids[b, j])


def prefix_lm(prefix: Value, i: Symbol, j: Symbol) -> Symbol:
    """Causal, except that every query sees the first `prefix` keys."""
    return Symbol("bool", "prefix_lm", *map(_integer, (prefix, i, j)))


def chunks(size: int, i: Symbol, j: Symbol) -> Symbol:
    """Causal within each run of `size` tokens, as in Llama 4's local layers."""
    return _ready_made("bool", "chunks", [size], i, j)


def neighbourhood_2d(
    image: tuple[int, int], kernel: tuple[int, int], i: Symbol, j: Symbol
) -> Symbol:
    """Each token of an image sees the `kernel` around it. Both are a height and a width."""
    (height, width), (rows, columns) = image, kernel
    return _ready_made("bool", "neighbourhood_2d", [height, width, rows, columns], i, j)


def t5_bucket(buckets: int, max_distance: int, bidirectional: bool, i: Symbol, j: Symbol) -> Symbol:
    """T5's bucket for a pair. T5 has 32, and a `max_distance` of 128."""
    return _ready_made("int", "t5_bucket", [buckets, max_distance, bidirectional], i, j)


def swin_relative_position(window: tuple[int, int], i: Symbol, j: Symbol) -> Symbol:
    """Swin's index into its table of relative positions, for a window of a height and a width."""
    height, width = window
    return _ready_made("int", "swin_relative_position", [height, width], i, j)


def _ready_made(kind: Kind, name: str, sizes: list[int], i: Symbol, j: Symbol) -> Symbol:
    return Symbol(kind, name, _integer(i), _integer(j), numbers=[int(size) for size in sizes])


def _integer(value: Any) -> Symbol:
    if (found := symbol(value)).kind == "real":
        raise TypeError("found a float, expected an integer: use `//` or `.int()`")
    return found.int()


def _alike(*values: Value) -> list[Symbol]:
    """All as floats if any is one, and else as integers."""
    symbols = [symbol(value) for value in values]
    is_real = any(each.kind == "real" for each in symbols)
    return [each.float() if is_real else each.int() for each in symbols]


def _arithmetic(operation: str, *values: Value) -> Symbol:
    operands = _alike(*values)
    return Symbol(operands[0].kind, operation, *operands)


_FUNCTIONS: dict[str, Any] = {
    function.__name__: function
    for function in (where, minimum, maximum, clamp, exp, exp2, log, tanh, sqrt, floor)
}


def _by_name(name: str, operands: Any, named: dict[str, Any]) -> Symbol:
    name = _OTHER_NAMES.get(name, name)
    function = _FUNCTIONS.get(name) or vars(Symbol).get(f"__{name}__")
    if function is None:
        raise TypeError(f"`{name}` does not work on symbols; see `attnscope.functions`")
    return symbol(function(symbol(operands[0]), *operands[1:], **named))

"""Calls a user's function on symbols, and lists its steps for the native module."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from ._arrays import Array
from .functions import Symbol, Value, symbol

#: An operation, the earlier steps that it works on, and its numbers.
Step: TypeAlias = tuple[str, list[int], list[float]]

MOST_TABLES = 4


class Tracer:
    """For the two functions of one call, which share its tables."""

    def __init__(self) -> None:
        self._tables: dict[int, Array] = {}

    def score(self, function: Callable[..., Value]) -> list[Step]:
        return self._steps(symbol(function(Symbol("real", "score"), *_indices())).float())

    def mask(self, function: Callable[..., Value]) -> list[Step]:
        result = symbol(function(*_indices()))
        if result.kind != "bool":
            raise TypeError("`mask_mod` returned a number, expected a comparison")
        return self._steps(result)

    def tensors(self) -> dict[str, Array]:
        if len(self._tables) > MOST_TABLES:
            found = len(self._tables)
            raise ValueError(f"the functions read {found} tables, expected at most {MOST_TABLES}")
        tables = (values if values.ndim else values.reshape(1) for values in self._tables.values())
        return {f"table_{number}": values for number, values in enumerate(tables)}

    def _steps(self, result: Symbol) -> list[Step]:
        steps: list[Step] = []
        places: dict[int, int] = {}
        waiting = [result]
        while waiting:
            last = waiting.pop()
            if missing := [each for each in last.operands if id(each) not in places]:
                waiting += [last, *missing]
            elif id(last) not in places:
                places[id(last)] = len(steps)
                operands = [places[id(each)] for each in last.operands]
                steps.append((last.operation, operands, self._numbers(last)))
        return steps

    def _numbers(self, step: Symbol) -> list[float]:
        if step.table is None:
            return step.numbers
        self._tables[id(step.table.values)] = step.table.values
        return [list(self._tables).index(id(step.table.values))]


def _indices() -> list[Symbol]:
    return [Symbol("int", "index", numbers=[axis]) for axis in range(4)]

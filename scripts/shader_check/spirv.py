"""Edits the decorations of a SPIR-V module."""

from __future__ import annotations

from array import array
from collections.abc import Iterator

HEADER_WORDS = 5
OP_DECORATE, OP_MEMBER_DECORATE = 71, 72
ROW_MAJOR, COL_MAJOR, ARRAY_STRIDE, MATRIX_STRIDE, BUILT_IN, OFFSET = 4, 5, 6, 7, 11, 35
WORKGROUP_ID = 26


def instructions(words: array[int]) -> Iterator[tuple[int | None, slice]]:
    """The decoration that each gives, if any, and where it lies."""
    start = HEADER_WORDS
    while start < len(words):
        length, opcode = divmod(words[start], 1 << 16)
        operand = {OP_DECORATE: 2, OP_MEMBER_DECORATE: 3}.get(opcode)
        yield operand and words[start + operand], slice(start, start + length)
        start += length


def without_layouts(module: bytes) -> bytes:
    words = array("I", module)
    kept = words[:HEADER_WORDS]
    for decoration, place in instructions(words):
        if decoration not in (ROW_MAJOR, COL_MAJOR, ARRAY_STRIDE, MATRIX_STRIDE, OFFSET):
            kept += words[place]
    return kept.tobytes()


def with_a_wrong_built_in(module: bytes) -> bytes:
    """`spirv-val` looks at built-ins only after layouts."""
    words = array("I", module)
    place = next(place for decoration, place in instructions(words) if decoration == BUILT_IN)
    words[place.stop - 1] = WORKGROUP_ID
    return words.tobytes()

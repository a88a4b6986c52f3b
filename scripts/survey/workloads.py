"""The cases and tile sizes that the report covers."""

from __future__ import annotations

from typing import NamedTuple

DTYPES = ["f32", "f16"]
#: bf16 differs from f16 only on the matrix kernels, so one case stands for it.
BF16_CASE = "prefill-4k"

#: Each case, the most telling first, with the flags that shrink it for a rehearsal.
CASES = {
    "prefill-4k": "--batch 1 --heads 2 --queries 256 --keys 256",
    "decode-128k": "--keys 1024",
    "softmax-32k": "--batch 1 --heads 1 --queries 16",
    "causal-4k": "--batch 1 --heads 2 --queries 256 --keys 256",
    "window-32k": "--heads 1 --queries 512 --keys 512 --window 128",
    "ragged": "--batch 4 --heads 2 --kv-heads 2",
    "prefill": "--heads 2 --queries 256 --keys 256",
    "causal": "--heads 2 --queries 256 --keys 256",
    "causal-backward": "--heads 2 --queries 256 --keys 256",
    "prefill-backward": "--heads 2 --queries 256 --keys 256",
    "decode": "--keys 512",
    "stream": "--keys 512",
    "softmax": "--queries 256",
}

#: The same for the pairs of `bench --serving`.
PAIRS = {
    "pages": "--keys 512",
    "q8": "--keys 512",
    "shared-prefix": "--keys 257",
    "idle-slots": "--heads 2 --keys 256",
    "q4": "--keys 512",
}


class Sweep(NamedTuple):
    kernel: str
    sizes: list[int]
    case: str
    dtype: str = "f32"
    software_only: bool = False


SWEEPS = [
    Sweep("prefill", [16, 32, 64, 128], "prefill-4k"),
    Sweep("decode", [1, 2, 4, 8, 16], "decode-128k"),
    Sweep("matrix-16", [16, 32, 64, 128], "prefill-4k", "f16"),
    Sweep("matrix-8", [16, 32, 64], "prefill-4k", "f16"),
    Sweep("softmax", [64, 128, 256, 512], "softmax-32k"),
    Sweep("softmax-long", [256, 512, 1024], "softmax-32k"),
    Sweep("rows", [2, 4, 6], "prefill-4k", software_only=True),
]


def uses_matrices(kernel: str) -> bool:
    return kernel.startswith("matrix-")


def has_matrix_kernel(case: str) -> bool:
    return not case.startswith("softmax")

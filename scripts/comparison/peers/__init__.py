"""The peers. Each is a module or an object with the functions of `Peer`, and a line here."""

from ..peer import Peer
from . import burn, ggml, ort
from .ggml_cpu import GgmlOnCpu
from .pytorch import PyTorch

#: Those that run on an adapter.
PEERS: dict[str, Peer] = {
    "ggml": ggml,
    "burn": burn,
    "onnxruntime": ort,
    "pytorch": PyTorch("fused", device="cuda"),
    "pytorch-eager": PyTorch("eager", device="cuda"),
}

#: Those that can read quantised keys and values.
QUANTISED_PEERS = ["ggml"]


def cpu_peers(simd: str | None) -> dict[str, Peer]:
    """Held to "avx2", or with None at the machine's best level."""
    return {
        "pytorch": PyTorch("fused", device="cpu", simd=simd),
        "pytorch-eager": PyTorch("eager", device="cpu", simd=simd),
        "ggml": GgmlOnCpu(simd),
    }

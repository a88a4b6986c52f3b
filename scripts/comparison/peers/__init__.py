"""The peers. Each is a module or an object with the functions of `Peer`, and a line here."""

from ..peer import Peer
from . import burn, ggml, ort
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

CPU_PEERS: dict[str, Peer] = {
    "pytorch": PyTorch("fused", device="cpu"),
    "pytorch-eager": PyTorch("eager", device="cpu"),
}

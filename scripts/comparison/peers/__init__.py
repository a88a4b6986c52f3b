"""The peers. Each is one module with the two functions of `Peer`, and a line here."""

from ..peer import Peer
from . import ggml

PEERS: dict[str, Peer] = {"ggml": ggml}

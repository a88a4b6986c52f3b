"""One long sequence, whose keys two processes share between them.

usage: python sharded_keys.py [TOKENS]
"""

import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import attnscope

PROCESSES = 2


def keys_and_values(rank: int, tokens: int) -> tuple[int, torch.Tensor, torch.Tensor]:
    """Where a rank's share starts, and the share itself."""
    first, end = (tokens * each // PROCESSES for each in (rank, rank + 1))
    k, v = torch.randn(2, 1, 2, end - first, 64, generator=torch.manual_seed(1 + rank))
    return first, k, v


def attend(rank: int, tokens: int, store: str) -> None:
    dist.init_process_group("gloo", store, rank=rank, world_size=PROCESSES)
    q = torch.randn(1, 4, tokens, 64, generator=torch.manual_seed(0))
    first, k, v = keys_and_values(rank, tokens)

    own = attnscope.partial(q, k, v, first_key=first, total_keys=tokens, causal=True)
    result = attnscope.finish(attnscope.merge(attnscope.distributed.gather(own)))

    if rank == 0:
        _, ks, vs = zip(*(keys_and_values(each, tokens) for each in range(PROCESSES)), strict=True)
        whole = attnscope.attention(q, torch.cat(ks, 2), torch.cat(vs, 2), causal=True)
        torch.testing.assert_close(dict(result), dict(whole), rtol=0, atol=1e-5)
        print(f"mean entropy {result.entropy.mean():.4f}; `out` and entropy agree with one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        arguments = (int(sys.argv[1]) if sys.argv[1:] else 8192, Path(folder, "store").as_uri())
        torch.multiprocessing.spawn(attend, arguments, nprocs=PROCESSES)

"""The command line."""

from __future__ import annotations

import argparse
import os
import sys
from functools import partial
from pathlib import Path

from . import ours, report
from .case import QUANTISED
from .peer import Peer
from .peers import PEERS, QUANTISED_PEERS, cpu_peers, matrix_kernel, one_thread
from .process import Environment, Failure
from .rounds import Comparison, Contest

DEFAULT_CASES = ["prefill", "causal", "decode", "softmax"]
#: The shapes that models have.
CPU_CASES = [
    *["sentences", "gpt2-decode", "short-decode", "batched-decode", "swin", "cross-attention"],
    *["vit", "bert", "prefill", "gemma", "llama", "causal-backward"],
]
PEER_NAMES = {"gpu": [*PEERS, matrix_kernel.NAME], "cpu": [*cpu_peers(None), one_thread.NAME]}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Times other libraries' kernels beside attnscope's, on the same driver or "
        "the same cores, in alternating rounds. Peers are installed on demand under "
        "${XDG_CACHE_HOME:-~/.cache}/attnscope; Burn takes about ten CPU-minutes to build. PyTorch "
        "comes from this Python if it has it, and is otherwise installed for --backend cpu only.",
        epilog="Exit status: 0 done, 1 a peer failed or gave a wrong result, 2 bad input or "
        "attnscope failed. Example: scripts/compare --case prefill --rounds 5",
    )
    parser.add_argument(
        "--backend",
        choices=PEER_NAMES,
        default="gpu",
        help="gpu times the WGSL kernels, on lavapipe if there is no GPU. cpu needs no driver: it "
        "times the CPU backend beside PyTorch and ggml on as many threads (RAYON_NUM_THREADS sets "
        "them), and beside itself on one (default: gpu)",
    )
    parser.add_argument(
        "--case",
        action="append",
        metavar="NAME",
        help="a case of `attnscope bench`, or q8 or q4 for decoding from such a cache beside "
        f"ggml's q8_0 or q4_1; repeatable (default: {', '.join(DEFAULT_CASES)}; on cpu "
        f"{', '.join(CPU_CASES)})",
    )
    peers = "; ".join(f"on {name}: {', '.join(names)}" for name, names in PEER_NAMES.items())
    parser.add_argument(
        "--peer", action="append", metavar="NAME", help=f"{peers}; repeatable (default: all)"
    )
    parser.add_argument(
        "--dtype",
        action="append",
        choices=["f32", "f16", "bf16"],
        help="repeatable (default: f32, and the attention cases in f16 on gpu or bf16 on cpu)",
    )
    parser.add_argument(
        "--simd",
        choices=["avx2"],
        help="on cpu, hold attnscope and its peers to this level (default: the machine's best)",
    )
    matrices = parser.add_mutually_exclusive_group()
    matrices.add_argument(
        "--no-matrices", action="store_true", help="keep attnscope off cooperative matrices"
    )
    # They are on by default.
    matrices.add_argument("--matrices", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="(default: 3)")
    parser.add_argument("--json", action="store_true", help="print a JSON object per case and type")
    parser.add_argument(
        "--binary", type=Path, metavar="PATH", help="time this attnscope instead of building one"
    )
    parser.add_argument("--lavapipe", action="store_true", help="use lavapipe even with a GPU")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds is {args.rounds}, expected at least 1")
    if args.binary and not args.binary.is_file():
        parser.error(f"--binary {args.binary} is not a file")
    known = PEER_NAMES[args.backend]
    for name in args.peer or []:
        if name not in known:
            parser.error(f"--peer is {name}, expected on {args.backend} one of {', '.join(known)}")
    for flag in ("matrices", "no-matrices", "lavapipe"):
        if args.backend == "cpu" and getattr(args, flag.replace("-", "_")):
            parser.error(f"--{flag} is about the GPU's kernels, so it cannot go with --backend cpu")
    if args.backend == "cpu" and set(args.case or []) & set(QUANTISED):
        parser.error("q8 and q4 are compared on the GPU only, so they cannot go with --backend cpu")
    if args.simd and args.backend != "cpu":
        parser.error("--simd is about the CPU backend, so it needs --backend cpu")
    return args


def _peers(args: argparse.Namespace, binary: Path, flags: list[str]) -> dict[str, Peer]:
    peers: dict[str, Peer] = {
        **cpu_peers(args.simd),
        one_thread.NAME: one_thread.OneThread(binary, flags),
    }
    if args.backend == "gpu":
        peers = {**PEERS, matrix_kernel.NAME: matrix_kernel.MatrixKernel(binary, flags)}
    left_out = matrix_kernel.NAME if args.no_matrices else None
    # Installing a peer that would sit out every case can take minutes.
    is_all_quantised = set(args.case or DEFAULT_CASES) <= set(QUANTISED)
    names = args.peer or (QUANTISED_PEERS if is_all_quantised else peers)
    return {name: peers[name] for name in names if name != left_out}


def _runs(args: argparse.Namespace) -> list[tuple[str, str]]:
    """Each type and case."""
    names = args.case or (CPU_CASES if args.backend == "cpu" else DEFAULT_CASES)
    cases = [name for name in names if name not in QUANTISED]
    runs = [(dtype, name) for dtype in args.dtype or ["f32"] for name in cases]
    if not args.dtype:
        half = "bf16" if args.backend == "cpu" else "f16"
        # Matrices play no part in a softmax.
        runs += [(half, name) for name in cases if not name.startswith("softmax")]
    return runs + [(name, name) for name in names if name in QUANTISED]


def _compare(args: argparse.Namespace) -> int:
    binary = args.binary.resolve() if args.binary else ours.build()
    flags = ["--backend", args.backend, *(["--no-matrices"] if args.no_matrices else [])]
    flags += ["--simd", args.simd] if args.simd else []
    env: Environment = os.environ
    if args.backend == "gpu":
        env = ours.driver_environment(binary, lavapipe=args.lavapipe)
    contest = Contest(_peers(args, binary, flags), env)
    results: list[Comparison] = []
    skipped: list[report.SkippedCase] = []
    try:
        for dtype, name in _runs(args):
            if name in QUANTISED:
                bench = partial(ours.bench_quantised, binary, name, flags, env)
            else:
                bench = partial(ours.bench, binary, ["--case", name, "--dtype", dtype, *flags], env)
            try:
                results.append(contest.compare(bench, args.rounds))
            except ours.Skipped as reason:
                skipped.append(report.SkippedCase(name, dtype, str(reason)))
    finally:
        # Finished cases are worth printing even if a later one fails or is interrupted.
        for line in (report.json_lines if args.json else report.text_lines)(results, skipped):
            print(line)
    return int(any(peer.error for result in results for peer in result.peers.values()))


def main() -> int:
    try:
        return _compare(_parse())
    except Failure as failure:
        print(f"compare: {failure}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130

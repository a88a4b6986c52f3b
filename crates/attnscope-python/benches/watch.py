"""Times five ways to run SmolLM2-135M on one text, each in a process of its own, in turn.

usage: python watch.py [TOKENS [ROUNDS]]

At 4,096 tokens `output_attentions=True` needs 20 GB.
"""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from time import perf_counter
from typing import Any

import torch
import transformers

import attnscope
import attnscope.transformers

MODEL = "HuggingFaceTB/SmolLM2-135M"
#: Each one's implementation, and where it gets entropy from.
WAYS = {
    "sdpa, no entropy": ("sdpa", None),
    "attnscope, watched": ("attnscope", "watch"),
    "sdpa, watched": ("sdpa", "watch"),
    "eager, a hook on each layer": ("eager", "hooks"),
    "eager, output_attentions": ("eager", "outputs"),
}


def entropy(weights: Any) -> Any:
    """Faster on a CPU than `torch.special.entr`."""
    return -weights.clamp_min(1e-37).log_().mul_(weights).sum(-1)


def run(model: Any, ids: Any, source: str | None) -> None:
    if source == "watch":
        with attnscope.watch(model) as scope:
            model(ids, use_cache=False)
        assert scope.entropy.shape[-1] == ids.shape[1]
    elif source == "outputs":
        for weights in model(ids, use_cache=False, output_attentions=True).attentions:
            entropy(weights)
    else:
        model(ids, use_cache=False)


def measure(implementation: str, source: str | None, tokens: int) -> tuple[float, float]:
    """Seconds, and the process's peak memory in GB."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(
        MODEL, attn_implementation=implementation, dtype=torch.float32
    )
    entropies = []
    for layer in model.layers if source == "hooks" else []:
        layer.self_attn.register_forward_hook(lambda *call: entropies.append(entropy(call[2][1])))
    ids = torch.randint(model.config.vocab_size, (1, tokens), generator=torch.manual_seed(0))
    with torch.no_grad():
        run(model, ids[:, :64], source)
        start = perf_counter()
        run(model, ids, source)
        seconds = perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main(tokens: int = 4096, rounds: int = 3) -> None:
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in WAYS}
    for turn in range(rounds):
        for name, (implementation, source) in WAYS.items():
            # Eager attention takes so much longer that one round tells.
            if turn == 0 or implementation != "eager":
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    found = process.submit(measure, implementation, source, tokens).result()
                results[name].append(found)
    print(f"{MODEL}, {tokens} tokens, PyTorch {torch.__version__}")
    for name, each in results.items():
        seconds, memory = zip(*each, strict=True)
        spread = f"({min(seconds):.1f} to {max(seconds):.1f})"
        print(f"{name:28} {median(seconds):6.1f} s {spread:18} {max(memory):5.1f} GB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

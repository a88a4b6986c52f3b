# /// script
# requires-python = ">=3.10"
# dependencies = ["torch", "transformers>=5.27,<6"]
# ///
"""Writes tiny.json: what transformers makes of the models that tests/cli/tiny.rs builds."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

TOKENS = [(7 * i * i + 3 * i + i // 5 + 1) % 31 for i in range(40)]
BASE = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 0.01,
    "tie_word_embeddings": False,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"type": "yarn", "factor": 4.0, "beta_fast": 4, "mscale": 2.0, "mscale_all_dim": 0.5}
CHANGES: dict[str, dict[str, Any]] = {
    "tied": {"tie_word_embeddings": True},
    "one_layer": {"num_hidden_layers": 1, "rope_theta": 100.0},
    "llama3": {"rope_theta": 500.0, "rope_scaling": LLAMA3},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}},
    "yarn": {"rope_theta": 100.0, "max_position_embeddings": 64, "rope_scaling": YARN},
    "mistral": {"model_type": "mistral", "sliding_window": 8},
    "qwen2": {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False},
}


def build(config: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Weights come from a seed each, and are exact in bf16 and f16."""
    options = AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = AutoModelForCausalLM.from_config(options, attn_implementation="eager").double().eval()
    tensors = {}
    for name, weight in model.named_parameters():
        state = seed = zlib.crc32(name.encode())
        values = []
        for _ in range(weight.numel()):
            state = (state * 1664525 + 1013904223) % 2**32
            values.append(((state >> 24) - 128) / (64 if "norm" in name else 256))
        weight.copy_(torch.tensor(values).view_as(weight))
        tensors[name] = [seed, list(weight.shape)]
    return model, tensors


def last_row(model: Any, tokens: list[int], first: int, window: int) -> Any:
    """With one layer, a cache is the same as a text of only the tokens it keeps."""
    kept = tokens[:first] + tokens[first:][-window:]
    return model(torch.tensor([kept]), output_attentions=True)


def heavy_logits(model: Any, first: int, heavy: int, window: int) -> Any:
    """H2O, a token at a time. With one layer, evicting a key is the same as masking it."""
    sums: list[dict[int, float]] = [{}, {}]
    rows = []
    for end in range(1, len(TOKENS)):
        mask = torch.zeros(1, 4, end, end, dtype=torch.double)
        mask[0, :, -1] = -1e30
        for group, held in enumerate(sums):
            held[end - 1] = 0.0
            mask[0, 2 * group : 2 * group + 2, -1, list(held)] = 0.0
        output = model(torch.tensor([TOKENS[:end]]), attention_mask=mask, output_attentions=True)
        rows.append(output.logits[0, -1])
        for group, held in enumerate(sums):
            weights = output.attentions[0][0, 2 * group : 2 * group + 2, -1].sum(0)
            for token in held:
                held[token] += float(weights[token])
            older = [(total, t) for t, total in held.items() if first <= t <= end - window]
            for _, token in sorted(older, reverse=True)[heavy:]:
                del held[token]
    return torch.stack(rows)


def losses(logits: Any) -> dict[str, list[float]]:
    nll = torch.nn.functional.cross_entropy(logits, torch.tensor(TOKENS[1:]), reduction="none")
    return {"nll": [round(value, 6) for value in nll.tolist()]}


def greedy(model: Any) -> list[dict[str, float]]:
    tokens, steps = TOKENS[:5], []
    for _ in range(30):
        output = last_row(model, tokens, 2, 6)
        weights = output.attentions[0][0, :, -1]
        tokens.append(int(output.logits[0, -1].argmax()))
        entropy = round(float(torch.special.entr(weights).sum(-1).mean()), 6)
        mass = round(float(weights[:, :2].sum(-1).mean()), 6)
        steps.append({"id": tokens[-1], "entropy": entropy, "prefix_mass": mass})
    return steps


def describe(name: str) -> dict[str, Any]:
    config = BASE | CHANGES[name]
    model, tensors = build(config)
    results = {"dense": losses(model(torch.tensor([TOKENS[:-1]])).logits[0])}
    case = {"config": config, "tensors": tensors, "token_ids": TOKENS, "results": results}
    if name == "one_layer":
        for first, window in [(0, 8), (2, 6)]:
            rows = [last_row(model, TOKENS[:end], first, window) for end in range(1, len(TOKENS))]
            results[f"{first}+{window}"] = losses(torch.stack([r.logits[0, -1] for r in rows]))
        results["1+4h+3"] = losses(heavy_logits(model, 1, 4, 3))
        return case | {"greedy": greedy(model)}
    return case


if __name__ == "__main__":
    with torch.no_grad():
        lines = [f'"{name}": {json.dumps(describe(name))}' for name in CHANGES]
    Path(__file__).with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

"""Six pretrained models, against their own eager attention. `scripts/test-python` runs this."""

from pathlib import Path

import pytest
import torch
import transformers as hf
from models import assert_near, eager_weights, entropy

import attnscope

STORY = (Path(__file__).parents[3] / "tests/data/sample.txt").read_text("utf-8")
TEXTS = [STORY[:300], STORY[400:520], STORY[600:800]]
MODELS = {
    "openai-community/gpt2": hf.AutoModelForCausalLM,
    "HuggingFaceTB/SmolLM2-135M": hf.AutoModelForCausalLM,
    "google-bert/bert-base-uncased": hf.AutoModelForMaskedLM,
    "google/vit-base-patch16-224": hf.AutoModelForImageClassification,
    "google-t5/t5-small": hf.AutoModelForSeq2SeqLM,
    "openai/whisper-tiny": hf.AutoModelForSpeechSeq2Seq,
}


def padded(name, side):
    """A model's inputs, and which of its outputs' positions are real."""
    if "vit" in name:
        return {"pixel_values": torch.randn(2, 3, 224, 224)}, torch.ones(2, dtype=torch.bool)
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    words = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    real = words["attention_mask"].bool()
    decoder = {f"decoder_{key}": value for key, value in words.items()}
    if "whisper" in name:
        tones = [torch.sin(torch.arange(16_000 * n) * 0.05 * n).numpy() for n in (1, 2, 3)]
        extractor = hf.AutoFeatureExtractor.from_pretrained(name)
        return {**extractor(tones, sampling_rate=16_000, return_tensors="pt"), **decoder}, real
    return {**words, **(decoder if "t5" in name else {})}, real


def distance(found, expected):
    """The largest difference, over the largest value if that is above 1."""
    return float((found - expected).abs().max() / expected.abs().max().clamp_min(1))


@pytest.mark.parametrize("name", MODELS)
def test_model(name):
    def load(implementation):
        return MODELS[name].from_pretrained(
            name, attn_implementation=implementation, dtype=torch.float32
        )

    ours, eager = models = load("attnscope"), load("eager")
    worst = {"logits": 0.0, "entropy": 0.0, "gradients": 0.0}
    for side in ("left", "right"):
        inputs, real = padded(name, side)
        # It is the model that gives the weights, so that both come from the same q and k.
        with attnscope.watch(eager) as scope:
            found, expected = (model(**inputs).logits[real] for model in models)
        worst["logits"] = max(worst["logits"], distance(found.detach(), expected.detach()))
        for layer, weights in enumerate(eager_weights(eager, inputs)):
            queries = weights.shape[2]
            error = torch.tensor(scope.entropy[layer, ..., :queries]) - entropy(weights)
            error = error.transpose(1, 2)[scope.real[layer, :, :queries]]
            worst["entropy"] = max(worst["entropy"], float(error.abs().max()))

    labels = torch.randint(found.shape[-1], found.shape[:1])
    for logits in (found, expected):
        torch.nn.functional.cross_entropy(logits, labels).backward()
    for own, other in zip(*(model.parameters() for model in models), strict=True):
        if other.grad is not None:
            worst["gradients"] = max(worst["gradients"], distance(own.grad, other.grad))
    print(f"\n{name}:", ", ".join(f"{what} within {x:.1e}" for what, x in worst.items()))
    assert_near(list(worst.values()), [0, 0, 0])

    if ours.can_generate():
        prompt = {key: x for key, x in padded(name, "left")[0].items() if "decoder" not in key}
        tokens = (model.generate(**prompt, max_new_tokens=20, do_sample=False) for model in models)
        assert torch.equal(*tokens)

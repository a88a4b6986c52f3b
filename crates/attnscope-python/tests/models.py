"""Small models with random weights, padded batches for them, and eager attention's answers."""

import torch
import transformers as hf

import attnscope.transformers  # noqa: F401

TEXT = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    # Large enough that attention is far from uniform.
    "initializer_range": 0.3,
}
GROUPED = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
WINDOWED = {**GROUPED, "sliding_window": 5}
WHISPER = {
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
    **{f"{token}_token_id": 1 for token in ("pad", "bos", "eos", "decoder_start")},
    **{"vocab_size": 50, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 10},
    **{"init_std": 0.3, "begin_suppress_tokens": None},
}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4, "vocab_size": 50}
CAUSAL, SEQ2SEQ = hf.AutoModelForCausalLM, hf.AutoModelForSeq2SeqLM
KINDS = {
    "gpt2": (CAUSAL, TEXT),
    "llama": (CAUSAL, GROUPED),
    "mistral": (CAUSAL, WINDOWED),
    "gemma2": (CAUSAL, {**WINDOWED, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4}),
    "gpt_oss": (CAUSAL, {**WINDOWED, "num_local_experts": 4}),
    "bert": (hf.AutoModelForMaskedLM, TEXT),
    "albert": (hf.AutoModelForMaskedLM, {**TEXT, "embedding_size": 16}),
    "modernbert": (hf.AutoModelForMaskedLM, {**TEXT, "local_attention": 6}),
    "vit": (hf.AutoModelForImageClassification, {**TEXT, "image_size": 12, "patch_size": 4}),
    "t5": (SEQ2SEQ, {**T5, "decoder_start_token_id": 0, "eos_token_id": None}),
    "whisper": (hf.AutoModelForSpeechSeq2Seq, WHISPER),
}
DECODERS = [kind for kind, (auto, _) in KINDS.items() if auto is CAUSAL]


def tiny(kind, implementation, **settings):
    torch.manual_seed(0)
    auto, own = KINDS.get(kind, (CAUSAL, TEXT))
    config = hf.AutoConfig.for_model(kind, **{**own, **settings})
    return auto.from_config(config, attn_implementation=implementation).eval()


def text(lengths, side="right", seed=0):
    ids = torch.randint(2, 50, (len(lengths), max(lengths)), generator=torch.manual_seed(seed))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def batch(kind, side="right"):
    """A model's inputs, and which of its outputs' positions are real."""
    words = text([12, 7, 9], side)
    real = words["attention_mask"].bool()
    if kind == "vit":
        return {"pixel_values": torch.randn(3, 3, 12, 12)}, torch.ones(3, dtype=torch.bool)
    if kind not in ("t5", "whisper"):
        return words, real
    decoder = {f"decoder_{name}": value for name, value in words.items()}
    sound = {"input_features": torch.randn(3, 8, 20)}
    return {**decoder, **(sound if kind == "whisper" else text([8, 12, 3], side, 1))}, real


def eager_weights(model, inputs):
    """Each layer's, in the order of a scope's layers."""
    with torch.no_grad():
        result = model(**inputs, output_attentions=True)
    if "attentions" in result:
        return list(result.attentions)
    decoder = zip(result.decoder_attentions, result.cross_attentions, strict=True)
    return [*result.encoder_attentions, *(weights for pair in decoder for weights in pair)]


def entropy(weights, has_sink=False):
    weights = weights.double()
    of_sink = torch.special.entr((1 - weights.sum(-1)).clamp_min(0)) if has_sink else 0
    return (torch.special.entr(weights).sum(-1) + of_sink).float()


def assert_near(found, expected, tolerance=1e-4):
    found, expected = (torch.as_tensor(x).double() for x in (found, expected))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)

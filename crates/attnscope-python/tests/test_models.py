"""`attn_implementation="attnscope"`, against eager attention."""

import pytest
import torch
from models import DECODERS, KINDS, assert_near, batch, text, tiny


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients(kind, side):
    inputs, real = batch(kind, side)
    models = [tiny(kind, name) for name in ("attnscope", "eager")]
    found, expected = (model(**inputs).logits[real] for model in models)
    assert_near(found, expected)
    for logits in (found, expected):
        logits.logsumexp(-1).mean().backward()
    for own, other in zip(*(model.parameters() for model in models), strict=True):
        assert (own.grad is None) == (other.grad is None)
        if own.grad is not None:
            assert_near(own.grad, other.grad)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
@pytest.mark.parametrize("lengths", [[9], [9, 4]])
@pytest.mark.parametrize("kind", [*DECODERS, "t5"])
def test_generated_tokens(kind, lengths, options):
    inputs = {**text(lengths, "left"), **options, "max_new_tokens": 8, "do_sample": False}
    found, expected = (tiny(kind, name).generate(**inputs) for name in ("attnscope", "eager"))
    assert torch.equal(found, expected)


def test_packed_documents_and_a_mask_that_changes_in_place():
    ids, models = text([8])["input_ids"], [tiny("llama", name) for name in ("attnscope", "eager")]
    packed = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]]), "use_cache": False}
    assert_near(*(model(ids, **packed).logits for model in models))
    mask = torch.zeros(1, 1, 8, 8)
    for _ in range(2):
        assert_near(*(model(ids, attention_mask=mask).logits for model in models))
        mask[..., 3] = torch.finfo().min


def test_dropout_is_on_in_training():
    model, inputs = tiny("llama", "attnscope", attention_dropout=0.5), text([8])
    assert torch.equal(model(**inputs).logits, model(**inputs).logits)
    assert not torch.equal(model.train()(**inputs).logits, model(**inputs).logits)


def test_a_model_that_would_misread_the_mask_is_refused():
    with pytest.raises(ValueError, match="attention interface"):
        tiny("bloom", "attnscope")(**text([8]))

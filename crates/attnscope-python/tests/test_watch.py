"""`watch` and its report, against the weights from `output_attentions=True`."""

import copy
import html
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from models import KINDS, assert_near, batch, eager_weights, entropy, text, tiny

import attnscope

REPOSITORY = Path(__file__).parents[3]


def assert_matches(scope, weights, has_sink=False):
    """Of the real queries, which the callers check apart."""
    assert len(scope.layers) == len(weights)
    heads = iter(scope.heads())
    for layer, own in enumerate(weights):
        queries, keys = own.shape[2:]
        real = torch.tensor(scope.real[layer, :, :queries])
        expected = entropy(own, has_sink).transpose(1, 2)[real]
        assert_near(scope.entropy[layer, ..., :queries].swapaxes(1, 2)[real], expected)
        assert_near(scope.key_mass[layer, ..., :keys], (own * real[:, None, :, None]).sum(2))
        for mean in expected.mean(0):
            head = next(heads)
            assert head["queries"] == real.sum()
            assert_near(head["mean_entropy"], mean)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("implementation", ["eager", "sdpa", "attnscope"])
@pytest.mark.parametrize("kind", KINDS)
def test_statistics_match_and_outputs_stay(kind, implementation, side):
    if implementation == "sdpa" and kind in ("gemma2", "gpt_oss"):
        implementation = None  # transformers' own choice, since sdpa has no softcap or sinks
    (inputs, real), model = batch(kind, side), tiny(kind, implementation)
    with attnscope.watch(model, ["entropy", "key_mass"]) as scope:
        watched = model(**inputs).logits
    assert torch.equal(watched, model(**inputs).logits)
    assert_matches(scope, eager_weights(tiny(kind, "eager"), inputs), kind == "gpt_oss")
    if kind != "vit":
        assert scope.real[-1].tolist() == real.tolist()
    for name in {head["kind"] for head in scope.heads()}:
        own = scope.select(name)
        for found, expected in zip(own.report().heads(), own.heads(), strict=True):
            assert (found["layer"], found["queries"]) == (expected["layer"], expected["queries"])
            assert_near(found["mean_entropy"], expected["mean_entropy"])


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_batches_of_different_lengths_follow_each_other(kind):
    model, batches = tiny(kind, "sdpa"), [text([5, 3]), text([9]), text([2, 7], "left")]
    with attnscope.watch(model) as scope:
        for inputs in batches:
            model(**inputs)
    assert scope.entropy.shape == (2, 5, 4, 9)
    assert scope.real[0].sum(1).tolist() == [5, 3, 9, 2, 7]
    assert np.isnan(scope.entropy[:, :2, :, 5:]).all()
    assert_near(scope.entropy[1, 2], entropy(eager_weights(tiny(kind, "eager"), batches[1])[1][0]))
    means = np.nanmean(np.where(scope.real[:, :, None], scope.entropy, np.nan), axis=(1, 3))
    for heads in (scope.heads(), scope.report().heads()):
        assert_near([head["mean_entropy"] for head in heads], means.flatten())


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_generated_tokens_continue_their_sequences(kind, cache, recwarn):
    model, prompt = tiny(kind, "attnscope"), text([6, 4], "left")
    with attnscope.watch(model, ["entropy", "key_mass", "argmax"]) as scope:
        ids = model.generate(**prompt, max_new_tokens=7, cache_implementation=cache)[:, :-1]
    mask = torch.cat([prompt["attention_mask"], torch.ones(2, 6, dtype=torch.long)], dim=1)
    weights = eager_weights(tiny(kind, "eager"), {"input_ids": ids, "attention_mask": mask})
    assert_matches(scope, weights)
    assert scope.argmax[1, 0].tolist() == weights[1][0].argmax(-1).tolist()
    # A cache with a window no longer has the keys that a report needs.
    assert scope.report().heads()[0]["queries"] == (22 if kind == "llama" else 10)
    assert any("generated" in str(each.message) for each in recwarn) == (kind == "mistral")


def test_each_cache_continues_its_own_sequences():
    model, ids = tiny("llama", "sdpa"), text([8])["input_ids"]
    expected = entropy(eager_weights(tiny("llama", "eager"), {"input_ids": ids})[1][0])
    with torch.no_grad(), attnscope.watch(model) as scope:
        first, second = (model(ids[:, :end]).past_key_values for end in (5, 3))
        model(ids[:, 5:], cache=copy.deepcopy(first))
        model(ids[:, :3], cache=first)  # a wrong guess
        model(ids[:, 3:], cache=second)
        first.crop(-3)
        model(ids[:, 5:7], cache=first)
    assert scope.real[1].sum(1).tolist() == [7, 8, 3]
    assert_near(scope.entropy[1, 0, :, :7], expected[:, :7])
    assert_near(scope.entropy[1, 1], expected)
    assert_near(scope.entropy[1, 2, :, :3], expected[:, 5:])


@pytest.mark.parametrize("pads_with_end", [False, True])
def test_a_sequence_that_has_ended_stops_counting(pads_with_end):
    model, prompt = tiny("llama", "sdpa"), text([6, 4], "left")
    end = int(model.generate(**prompt, max_new_tokens=1)[1, -1])
    model.generation_config.update(eos_token_id=end, pad_token_id=end if pads_with_end else 0)
    with attnscope.watch(model) as scope:
        steps = model.generate(**prompt, max_new_tokens=5).shape[1] - 1
    assert steps > 7 and scope.real[0].sum(1).tolist() == [steps, 5]
    assert scope.heads()[0]["queries"] == scope.report().heads()[0]["queries"] == steps + 5


def test_padding_is_told_from_other_masks():
    model, ids = tiny("llama", "eager"), text([6])["input_ids"]
    padded, without_own = torch.zeros(1, 1, 6, 6), torch.eye(6)[None, None] * torch.finfo().min
    padded[..., 4:] = -1e4
    with attnscope.watch(model) as scope:
        for mask in (padded, without_own):
            model(ids, attention_mask=mask)
    assert scope.real[0].sum(1).tolist() == [4, 6]


def test_a_scope_and_a_watched_model_can_be_copied():
    model = tiny("llama", "sdpa")
    with attnscope.watch(model) as scope:
        model(**text([6]))
        pickle.loads(pickle.dumps(model))(**text([6]))
    again = pickle.loads(pickle.dumps(scope))
    assert again.entropy.shape == (2, 1, 4, 6) and again.heads() == scope.heads()
    assert again.report().heads() == scope.report().heads()


def test_an_encoder_and_its_decoder_through_generate():
    model = tiny("t5", "sdpa")
    with attnscope.watch(model) as scope:
        for _ in range(2):
            model.generate(**text([8, 5]), max_new_tokens=4)
    shapes = [scope.select(kind).entropy.shape for kind in ("encoder", "decoder", "cross")]
    assert shapes == [(2, 4, 4, 8), (2, 4, 4, 4), (2, 4, 4, 4)]
    with pytest.warns(UserWarning, match="leaves out"):
        assert scope.report().heads()[0]["queries"] == 13


def test_training_is_counted_once_and_is_not_changed():
    def gradients(model):
        torch.manual_seed(1)
        model.zero_grad()
        model(**text([8]), use_cache=False).logits.sum().backward()
        return [weight.grad.clone() for weight in model.parameters()]

    model, other = tiny("gpt2", "attnscope").train(), tiny("gpt2", "eager")
    model.gradient_checkpointing_enable()
    with attnscope.watch(model) as scope, attnscope.watch(model, []) as inner:
        watched = gradients(model)
        other(**text([8]))
    assert all(map(torch.equal, watched, gradients(model)))
    assert scope.entropy.shape == (2, 1, 4, 8)
    assert scope.heads() == inner.heads()


def test_the_reports_numbers():
    model, inputs = tiny("gpt2", "eager"), text([16])
    values = []
    model.transformer.h[0].attn.c_attn.register_forward_hook(lambda *call: values.append(call[2]))
    with attnscope.watch(model) as scope:
        model(**inputs)
    weights = eager_weights(model, inputs)[0][0].double()
    v = values[0].detach()[0, :, 64:].view(16, 4, 8).transpose(0, 1).double()
    key = torch.arange(16)
    kept = weights * ((key > key[:, None] - 3) | (key < 2))
    kept /= kept.sum(-1, keepdim=True)
    heads = scope.report(window=3, keep_first=2).heads()[:4]
    assert_near([x["weight_moved"] for x in heads], (weights - kept).abs().sum(-1).mean(-1) / 2)
    change = ((kept - weights) @ v).norm(dim=(1, 2)) / (weights @ v).norm(dim=(1, 2))
    assert_near([x["out_change"] for x in heads], change)


def test_a_report_is_saved_shown_and_compared(tmp_path):
    reports = []
    for spread in (0.3, 0.1):
        model = tiny("llama", "sdpa", initializer_range=spread)
        with attnscope.watch(model) as scope:
            model(**text([9]))
        reports.append(scope.report(tmp_path / "model.html"))
    assert (tmp_path / "model.html").read_text("utf-8") == reports[1].html()
    assert html.escape(reports[1].html()) in scope._repr_html_()
    assert "Cost of a smaller cache" in repr(reports[0])
    changes = reports[1].compare(reports[0])
    assert [x["mean_entropy_before"] for x in changes] == [
        x["mean_entropy"] for x in reports[0].heads()
    ]
    assert all(x["mean_entropy_change"] > 0 for x in changes)
    with pytest.raises(FileNotFoundError):
        attnscope.report(tmp_path / "gone.safetensors")


def test_a_capture_gives_the_commands_numbers():
    capture = REPOSITORY / "assets/gpt2_layer5.safetensors"
    command = [sys.executable, "-m", "attnscope", "report", capture, "--json", "--backend=cpu"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert attnscope.report(capture, backend="cpu").heads() == list(map(json.loads, lines))


def test_the_capture_script_saves_what_watch_sees(tmp_path):
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(50)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer, model = PreTrainedTokenizerFast(tokenizer_object=words), tiny("gemma2", "eager")
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "model")
    story = " ".join(f"w{n}" for n in range(2, 22))
    (tmp_path / "story").write_text(story)
    script = [sys.executable, REPOSITORY / "scripts/capture.py"]
    subprocess.check_call([*script, "model", "--text", "story", "--out", "layers"], cwd=tmp_path)
    with attnscope.watch(model, tokenizer=tokenizer) as scope:
        model(torch.arange(2, 22)[None])
    for found, expected in zip(
        attnscope.report(tmp_path / "layers").heads(), scope.report().heads(), strict=True
    ):
        assert [x["token"] for x in found["sinks"]] == [x["token"] for x in expected["sinks"]]
        for name in ("mean_entropy", "weight_moved", "out_change"):
            assert_near(found[name], expected[name])


def test_misuse_is_named_and_leaves_no_hook():
    from transformers import AttentionInterface

    model, before = tiny("gpt2", "sdpa"), AttentionInterface.get_interface
    with pytest.raises(IndexError), attnscope.watch(model) as scope:
        model(torch.tensor([[99]]))
    assert AttentionInterface.get_interface is before and not model._forward_hooks
    with pytest.raises(ValueError, match="no attention layer ran"):
        scope.heads()
    with pytest.raises(AttributeError, match="`stats` asked for entropy"):
        _ = scope.key_mass
    with pytest.raises(TypeError, match="transformers model"), attnscope.watch("gpt2"):
        pass

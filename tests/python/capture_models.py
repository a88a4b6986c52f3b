"""Holds attnscope, run on what capture.py saves, to the models' own attention weights.

Needs capture.py's dependencies, four downloaded models and `attnscope`; see docs/capture.md.
"""

import io
import json
import subprocess
import tempfile
import unittest
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

import capture

DATA = Path(__file__).parents[1] / "data"
SAMPLE = DATA / "sample.txt"
GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
VIT = "google/vit-base-patch16-224"
TINY = {
    "vocab_size": 30522,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    # Large enough that attention is far from uniform.
    "initializer_range": 0.3,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 5}


def metadata(layer: Path) -> dict[str, str]:
    with safe_open(layer, "pt") as file:
        return dict(file.metadata())


class Models(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.out = self.folder / "capture"
        self.image = self.folder / "image.png"
        Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 100).save(self.image)

    def tiny(self, kind: str, **settings: Any) -> str:
        """The folder of a small model with random weights and BERT's tokenizer."""
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **{**TINY, **settings})
        transformers.AutoModel.from_config(config).save_pretrained(self.folder / kind)
        transformers.AutoTokenizer.from_pretrained(BERT).save_pretrained(self.folder / kind)
        return str(self.folder / kind)

    def run_capture(self, *arguments: object) -> tuple[int, str]:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
            status = capture.main([*map(str, arguments), "--out", str(self.out)])
        return status, errors.getvalue()

    def layers(self, *arguments: object) -> list[Path]:
        status, errors = self.run_capture(*arguments)
        self.assertEqual(status, 0, errors)
        return sorted(self.out.iterdir())

    def assert_refused(self, message: str, *arguments: object) -> None:
        before = sorted(self.folder.iterdir())
        status, errors = self.run_capture(*arguments)
        self.assertEqual(status, 2)
        self.assertIn(message, errors)
        self.assertEqual(sorted(self.folder.iterdir()), before)

    def attnscope(self, layer: Path, *flags: str) -> Any:
        saved = metadata(layer)
        options = [
            f"--{key}={saved[key]}" for key in ("window", "scale", "softcap") if key in saved
        ]
        options += ["--causal"] if "causal" in saved else []
        result = self.folder / "result.safetensors"
        command = ["attnscope", "run", str(layer), *options, *flags, "--out", str(result)]
        done = subprocess.run(command, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        return {name: tensor.clone() for name, tensor in load_file(result).items()}

    def assert_own_weights(self, name: str, layers: list[Path], inputs: Any) -> None:
        model = transformers.AutoModel.from_pretrained(
            name, attn_implementation="eager", dtype=torch.float32
        )
        if model.config.is_encoder_decoder:
            model = model.get_encoder()
        with torch.inference_mode():
            own = model(**inputs, output_attentions=True).attentions
        self.assertEqual(len(layers), len(own))
        worst = 0.0
        for layer, expected in zip(layers, own):
            found = self.attnscope(layer, "--stats=weights", "--backend=reference")["weights"]
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
            worst = max(worst, float((found - expected).abs().max()))
        print(f"{Path(name).name}: weights within {worst:.1e}")

    def check_text(self, name: str, count: int) -> list[Path]:
        layers = self.layers(name, "--text", SAMPLE, "--max-tokens", count)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ids = tokenizer(SAMPLE.read_text("utf-8"), truncation=True, max_length=count).input_ids
        self.assert_own_weights(name, layers, {"input_ids": torch.tensor([ids])})
        return layers

    def test_gpt2_and_its_144_heads(self) -> None:
        expected = json.loads((DATA / "gpt2_heads.json").read_text("utf-8"))
        layers = self.check_text(GPT2, 256)
        flags = ["--stats=entropy,prefix_mass", "--backend=gpu"]
        results = [self.attnscope(layer, *flags) for layer in layers]
        for stat, key in [("entropy", "mean_entropy"), ("prefix_mass", "mean_weight_on_token_0")]:
            found = torch.stack([result[stat][0].double().mean(dim=1) for result in results])
            wanted = torch.tensor(expected[key], dtype=torch.float64)
            torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3)
            print(f"gpt2: {key} within {(found - wanted).abs().max():.1e}")
        self.assertEqual(divmod(int(found.argmax()), 12), (5, 1))

    def test_smollm2_gets_no_start_token(self) -> None:
        layers = self.check_text("HuggingFaceTB/SmolLM2-135M", 128)
        self.assertEqual(json.loads(metadata(layers[0])["tokens"])[:2], ["The", " ferry"])
        self.assertEqual(load_file(layers[0])["k"].shape, (1, 3, 128, 64))

    def test_bert_keeps_its_special_tokens(self) -> None:
        tokens = json.loads(metadata(self.check_text(BERT, 128)[0])["tokens"])
        self.assertEqual((len(tokens), tokens[0], tokens[-1]), (128, "[CLS]", "[SEP]"))

    def test_vit(self) -> None:
        layers = self.layers(VIT, "--image", self.image)
        processor = transformers.AutoImageProcessor.from_pretrained(VIT)
        with Image.open(self.image) as image:
            inputs = processor(images=image.convert("RGB"), return_tensors="pt")
        self.assert_own_weights(VIT, layers, inputs)
        tokens = json.loads(metadata(layers[0])["tokens"])
        self.assertEqual((tokens[:3], tokens[-1]), (["[CLS]", "r0c0", "r0c1"], "r13c13"))

    def test_pieces_of_a_character_show_all_of_it(self) -> None:
        text = self.folder / "text.txt"
        text.write_text("a\U0001f9a6", "utf-8")
        tokens = json.loads(metadata(self.layers(GPT2, "--text", text)[0])["tokens"])
        self.assertEqual(tokens, ["a"] + ["\U0001f9a6"] * 3)

    def test_each_layer_has_its_own_window_without_a_whole_mask(self) -> None:
        name = self.tiny("gemma2", **GROUPED, attn_logit_softcapping=2.0, query_pre_attn_scalar=4)
        with mock.patch.object(capture, "BLOCK_ELEMENTS", 300):
            layers = self.check_text(name, 24)
        rules = [[metadata(at).get(key) for key in ("window", "softcap", "scale")] for at in layers]
        self.assertEqual(rules, [["5", "2.0", "0.5"], [None, "2.0", "0.5"]])
        self.assertEqual(sorted(load_file(layers[0])), ["k", "q", "v"])

    def test_learned_sinks(self) -> None:
        name = self.tiny("gpt_oss", **GROUPED, num_local_experts=4)
        self.assertIn("sink", load_file(self.check_text(name, 24)[0]))

    def test_a_two_sided_window_becomes_a_mask(self) -> None:
        with mock.patch.object(capture, "BLOCK_ELEMENTS", 300):
            layers = self.check_text(self.tiny("modernbert", local_attention=8), 24)
        self.assertEqual(["mask" in load_file(layer) for layer in layers], [False, True])

    def test_relative_positions_become_a_bias(self) -> None:
        with mock.patch.object(capture, "BLOCK_ELEMENTS", 300):
            layers = self.check_text(self.tiny("t5", d_ff=32), 24)
        self.assertIn("bias", load_file(layers[1]))

    def test_attention_that_a_capture_cannot_describe_is_refused(self) -> None:
        module = transformers.models.bert.modeling_bert
        own = module.eager_attention_forward

        def sharper_in_layer_1(layer: Any, query: Any, *rest: Any, **options: Any) -> Any:
            return own(layer, query * (1 + 0.01 * layer.layer_idx), *rest, **options)

        with mock.patch.object(module, "eager_attention_forward", sharper_in_layer_1):
            self.assert_refused("cannot capture layer 1", self.tiny("bert"), "--text", SAMPLE)

    def test_models_and_inputs_that_do_not_fit(self) -> None:
        text = ("--text", SAMPLE)
        self.assert_refused("no such folder", self.folder / "gone", *text)
        self.assert_refused("no config.json", self.folder, *text)
        self.assert_refused("cannot hook", self.tiny("bloom"), *text)
        self.assert_refused("use --image", VIT, *text)
        self.assert_refused("as an image", VIT, "--image", SAMPLE)
        name = self.tiny("roberta", max_position_embeddings=34, pad_token_id=1)
        self.assert_refused("use --text", name, "--image", self.image)
        self.assert_refused("no room for text", name, *text, "--max-tokens", 2)
        self.assert_refused("more than the 32 positions", name, *text, "--max-tokens", 33)
        self.check_text(name, 32)

    def test_incomplete_folders(self) -> None:
        folder = Path(self.tiny("bert"))
        for file in folder.glob("tokenizer*"):
            file.unlink()
        self.assert_refused("tokenizer", folder, "--text", SAMPLE)
        config = json.loads((folder / "config.json").read_text("utf-8"))
        (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 3}))
        self.assert_refused("of its weights", folder, "--text", SAMPLE)


if __name__ == "__main__":
    unittest.main()

#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10"
# dependencies = ["pillow", "safetensors", "torch", "torchvision", "transformers>=5.27,<6"]
# ///
"""Saves each attention layer's q, k and v from a Hugging Face transformers model."""

# PyTorch takes seconds to load, so it is imported only once the arguments are known to be good.
from __future__ import annotations

import argparse
import importlib
import io
import json
import math
import os
import shutil
import signal
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from torch import Tensor

# This part of the Python package needs nothing built or installed.
sys.path.append(str(Path(__file__).resolve().parents[1] / "crates/attnscope-python/python"))
from attnscope._models.hooks import intercepting
from attnscope._models.masks import Rule, as_visible, find_rule
from attnscope._models.tokens import has_vocabulary, token_names

EXAMPLES = """examples:
  capture.py openai-community/gpt2 --text story.txt --max-tokens 256 --out gpt2
  capture.py google/vit-base-patch16-224 --image cat.jpg --out vit
"""
LAYER_FILES = "layer_*.safetensors"
# The most scores or mask elements of a layer that are held at once.
BLOCK_ELEMENTS = 1 << 24


class CaptureError(Exception):
    """Something that the user can put right, or a model that cannot be captured."""


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Says what was being done when a library raised one of its many kinds of error."""
    try:
        yield
    except CaptureError:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise CaptureError(f"{what}: {' '.join(reason.splitlines()[:2]).strip()}") from error


def say(text: str, stream: TextIO | None) -> None:
    """Prints in any encoding. A reader that has left is no error, nor is a lost remark."""
    if stream is None:
        return
    try:
        encoding = stream.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError as error:
        # Python would try the rest of the buffer again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise CaptureError(f"cannot write to standard output: {error.strerror}") from error


def read_text(path: Path) -> str:
    """The file's text, without a byte-order mark and with LF line ends."""
    with explained(f"cannot read {path}"):
        data = path.read_bytes()
    not_text = CaptureError(f"{path} is not UTF-8 text; save it as that, or use --image")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    if not text.strip():
        raise CaptureError(f"{path} is empty; there is no text to run the model on")
    return text


def read_image(path: Path) -> Any:
    from PIL import Image, ImageOps

    with explained(f"cannot read {path} as an image"), Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


@contextmanager
def on_signal(tidy: Callable[[], None]) -> Iterator[None]:
    """Tidies up and ends at once, where an exception would wait for downloads or be caught."""

    def stop(number: int, _frame: object) -> None:
        tidy()
        if os.isatty(2):
            os.write(2, b"\n")  # past any progress bar
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    stops = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    heeded = [each for each in stops if signal.getsignal(each) != signal.SIG_IGN]
    earlier = {each: signal.signal(each, stop) for each in heeded}
    try:
        yield
    finally:
        for each, handler in earlier.items():
            signal.signal(each, handler)


def refuse_to_replace(out: Path) -> None:
    if any(out.glob(LAYER_FILES)):
        raise CaptureError(f"{out} already holds a capture; remove it or choose another --out")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A folder whose files move to `out` only if the block finishes."""
    with explained(f"cannot write to {out}"):
        missing = [path for path in (out, *out.parents) if not path.exists()]
        nearest = missing[-1].parent if missing else out
        if not nearest.is_dir():
            raise CaptureError(f"cannot write to {out}: {nearest} is not a folder")
        refuse_to_replace(out)
    # On the same file system as `out`, so that moving is renaming.
    stage = nearest / f".capture-{uuid.uuid4().hex}"
    moved: list[Path] = []

    def undo() -> None:
        shutil.rmtree(stage, ignore_errors=True)
        for path in (*moved, *missing):
            with suppress(OSError):
                path.rmdir() if path in missing else path.unlink()

    with on_signal(undo):
        try:
            with explained(f"cannot write to {out}"):
                stage.mkdir()
            yield stage
            with explained(f"cannot write to {out}"):
                # Another capture may have finished while the model ran.
                refuse_to_replace(out)
                out.mkdir(parents=True, exist_ok=True)
                for file in sorted(stage.iterdir()):
                    moved.append(out / file.name)
                    file.rename(moved[-1])
                stage.rmdir()
        except BaseException:
            undo()
            raise


def load_model(name: str, wants_image: bool) -> Any:
    """The part of the model that takes the input, in f32 and with its plain attention."""
    import torch
    from transformers import AutoConfig, AutoModel

    folder = Path(name).is_dir()
    if folder and not (Path(name) / "config.json").is_file():
        raise CaptureError(f"{name} is not a model's folder: it has no config.json")
    unknown = "" if folder else " (no such folder, so it was looked up on the Hugging Face Hub)"
    with explained(f"cannot load the model {name}{unknown}"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    # This variant of GPT-2's attention bypasses the interface, and changes nothing in f32.
    if getattr(config, "reorder_and_upcast_attn", False):
        config.reorder_and_upcast_attn = False
    with explained(f"cannot load the weights of {name}"):
        model, loading = AutoModel.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
        )
    # transformers fills these with noise. A pooler comes after the last layer, so it can be.
    missing = sorted(key for key in loading["missing_keys"] if "pooler" not in key)
    if missing:
        raise CaptureError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}")

    if config.is_encoder_decoder and model.main_input_name == "input_ids":
        say(f"note: {name} also has a decoder; only its encoder is captured", sys.stderr)
        model = model.get_encoder()
    if hasattr(model, "text_model") and hasattr(model, "vision_model"):
        model = model.vision_model if wants_image else model.text_model

    takes = model.main_input_name
    if takes == "input_ids" and wants_image:
        raise CaptureError(f"{name} takes a text, not an image; use --text")
    if takes == "pixel_values" and not wants_image:
        raise CaptureError(f"{name} takes an image, not a text; use --image")
    if takes not in ("input_ids", "pixel_values"):
        raise CaptureError(f"{name} takes {takes}, which is neither a text nor an image")
    return model.eval()


def positions(model: Any) -> int | None:
    """How many tokens the model has positions for, if there is a limit."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(limit, int) or limit < 1:
        return None
    # RoBERTa and its kin count positions from just past their padding index.
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return limit if padding is None else limit - int(padding) - 1


@dataclass
class Input:
    """A model's arguments, and a name for each token or patch in them."""

    arguments: dict[str, Any]
    names: list[str]
    # How many register tokens an image model puts before its patches; None for a text.
    registers: int | None = None

    def tokens(self, count: int) -> list[str] | None:
        """The names of a layer's `count` tokens, or None if they cannot be these."""
        added = count - len(self.names)
        if self.registers is None or added <= 0:
            return self.names if added == 0 else None
        kind = "REG" if added == 1 + self.registers else "EXTRA"
        return ["[CLS]", *(f"[{kind}{i}]" for i in range(added - 1)), *self.names]


def text_input(name: str, model: Any, text: str, max_tokens: int | None) -> Input:
    import torch
    from transformers import AutoTokenizer

    with explained(f"cannot load the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not has_vocabulary(tokenizer):
        raise CaptureError(f"{name} has no tokenizer files; save the tokenizer beside the model")
    special = tokenizer.num_special_tokens_to_add()
    if max_tokens is not None and max_tokens <= special:
        raise CaptureError(
            f"--max-tokens {max_tokens} leaves no room for text: {name} adds {special} of its own"
        )
    tokenizer.truncation_side = "right"
    encoded = tokenizer(
        text,
        truncation=max_tokens is not None,
        max_length=max_tokens,
        return_offsets_mapping=tokenizer.is_fast,
    )
    ids = encoded["input_ids"]
    if len(ids) <= special:
        raise CaptureError(f"the text is empty to the tokenizer of {name}: it gives no tokens")
    limit = positions(model)
    if limit is not None and len(ids) > limit:
        raise CaptureError(
            f"{len(ids)} tokens are more than the {limit} positions of {name}; "
            f"use --max-tokens {limit}"
        )

    def text_of(index: int) -> str:
        return text[slice(*encoded["offset_mapping"][index])]

    names = token_names(tokenizer, ids, text_of if tokenizer.is_fast else None)
    return Input({"input_ids": torch.tensor([ids]), "use_cache": False}, names)


def image_input(name: str, model: Any, image: Any) -> Input:
    from transformers import AutoImageProcessor

    patch = getattr(model.config, "patch_size", None)
    if patch is None:
        raise CaptureError(f"cannot capture {name}: it is not a transformer over image patches")
    with explained(f"cannot prepare the image for {name}"):
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        pixels = processor(images=image, return_tensors="pt")["pixel_values"]
    height, width = (patch, patch) if isinstance(patch, int) else patch
    rows, columns = pixels.shape[-2] // height, pixels.shape[-1] // width
    names = [f"r{row}c{column}" for row in range(rows) for column in range(columns)]
    return Input({"pixel_values": pixels}, names, getattr(model.config, "num_register_tokens", 0))


@dataclass
class LazyMask:
    """Stands in for the additive mask of a long input, and makes only the rows asked for."""

    arguments: dict[str, Any]

    def rows(self, rows: range) -> Tensor:
        from transformers.masking_utils import eager_mask

        part = {
            "q_length": len(rows),
            "q_offset": self.arguments.get("q_offset", 0) + rows.start,
            "allow_is_bidirectional_skip": False,
        }
        return eager_mask(**{**self.arguments, **part})


def make_mask(**arguments: Any) -> Tensor | LazyMask | None:
    from transformers.masking_utils import eager_mask

    # A few models compute with their mask, so they get a real one while that is small.
    if arguments["q_length"] * arguments["kv_length"] <= BLOCK_ELEMENTS:
        return eager_mask(**arguments)
    return LazyMask(arguments)


def rows_of(matrix: Tensor | LazyMask, rows: range) -> Tensor:
    """Some queries' part of a mask or bias, which may be broadcast over the queries."""
    if isinstance(matrix, LazyMask):
        return matrix.rows(rows)
    if matrix.shape[-2] == 1:
        return matrix
    return matrix[..., rows.start : rows.stop, :]


def blocks(count: int, heads: int = 1) -> list[range]:
    step = max(1, BLOCK_ELEMENTS // (count * heads))
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


@dataclass
class Layer:
    """One layer's attention, in attnscope's terms."""

    tensors: dict[str, Tensor]
    scale: float
    softcap: float | None
    causal: bool = False
    window: int | None = None

    def metadata(self) -> dict[str, str]:
        options = {
            "causal": self.causal or None,
            "window": self.window,
            "scale": self.scale,
            "softcap": self.softcap,
        }
        return {name: json.dumps(value) for name, value in options.items() if value is not None}

    def take_mask(self, mask: Tensor | LazyMask) -> None:
        """Describes an additive mask by options if they match it in full, or else by a tensor."""
        count = self.tensors["k"].shape[2]

        def own_rows(rows: range) -> Tensor:
            return rows_of(mask, rows).expand(-1, -1, len(rows), count)

        rule = find_rule(own_rows, blocks(count), count)
        if rule and rule.query_offset == 0 and not rule.lookahead and rule.real_keys is None:
            self.causal, self.window = rule.lookahead == 0 or count == 1, rule.window
            return
        whole = rows_of(mask, range(count))
        if (visible := as_visible(whole)) is not None:
            self.tensors["mask"] = visible
        else:
            self.tensors["bias"] = whole + self.tensors.get("bias", 0)

    def explains(self, out: Tensor) -> bool:
        """Whether attention on what is saved gives a few rows of the model's `out`."""
        import torch

        q = self.tensors["q"][0]
        heads, count, _ = q.shape
        k, v = (self.tensors[name][0].double() for name in "kv")
        for row in {round((count - 1) * eighth / 8) for eighth in range(9)}:
            rows = range(row, row + 1)
            grouped = q[:, row].double().reshape(len(k), heads // len(k), -1)
            logits = (self.scale * grouped @ k.mT).reshape(1, heads, 1, count)
            # The model works in f32, where large logits cost it accuracy.
            tolerance = (1e-4 + 1e-6 * logits.abs().max()) * v.abs().max()
            if self.softcap is not None:
                logits = self.softcap * torch.tanh(logits / self.softcap)
            if "bias" in self.tensors:
                logits = logits + rows_of(self.tensors["bias"], rows)
            visible = Rule(0, 0 if self.causal else None, self.window).allows(rows, count)
            if "mask" in self.tensors:
                visible = visible & rows_of(self.tensors["mask"], rows)
            logits = logits.masked_fill(~visible, -math.inf).reshape(heads, count)
            sink = self.tensors.get("sink", torch.full([heads], -math.inf))
            weights = torch.cat([logits, sink[:, None]], dim=1).softmax(dim=1)[:, :-1]
            found = (weights.reshape(len(k), -1, count) @ v).reshape(heads, -1)
            if not (found - out[0, row]).abs().max() <= tolerance:
                return False
        return True


class Recorder:
    """Runs each layer's own attention function, and saves its inputs."""

    def __init__(self, name: str, given: Input, folder: Path) -> None:
        self.name, self.given, self.folder = name, given, folder
        self.layers: list[int] = []
        self.tokens = 0

    def __call__(
        self,
        own: Callable[..., Any],
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | LazyMask | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        # A hybrid model numbers its other layers too; one that shares weights repeats a number.
        number = max(getattr(module, "layer_idx", 0) or 0, max(self.layers, default=-1) + 1)
        cannot = f"cannot capture layer {number} of {self.name}"
        batch, heads, count, size = query.shape
        tokens = self.given.tokens(count)
        if batch != 1 or key.shape[2] != count or tokens is None:
            raise CaptureError(
                f"{cannot}: it is not self-attention over the whole input, but has {batch} "
                f"group(s) of {count} queries on {key.shape[2]} keys"
            )
        if not all(tensor.isfinite().all() for tensor in (query, key, value)):
            raise CaptureError(f"{cannot}: its q, k or v is not finite, so it cannot be checked")

        bias = options.get("position_bias")
        out = query.new_empty(1, count, heads, value.shape[-1])
        for rows in blocks(count, heads):
            part = slice(rows.start, rows.stop)
            if bias is not None:
                options["position_bias"] = rows_of(bias, rows)
            mask = None if attention_mask is None else rows_of(attention_mask, rows)
            out[:, part] = own(module, query[:, :, part], key, value, mask, **options)[0]

        tensors = {"q": query, "k": key, "v": value, "bias": bias, "sink": options.get("s_aux")}
        scale = options.get("scaling")
        layer = Layer(
            {name: tensor for name, tensor in tensors.items() if tensor is not None},
            scale=size**-0.5 if scale is None else float(scale),
            softcap=options.get("softcap"),
        )
        if attention_mask is not None:
            layer.take_mask(attention_mask)
        if not layer.explains(out):
            raise CaptureError(
                f"{cannot}: attention on its q, k and v does not give the model's own output, "
                f"so {type(module).__name__} does something that a capture cannot describe"
            )
        self.save(number, layer, tokens)
        return out, None

    def save(self, number: int, layer: Layer, tokens: list[str]) -> None:
        from safetensors.torch import save

        # safetensors takes neither views nor tensors that share memory.
        tensors = {name: tensor.clone().contiguous() for name, tensor in layer.tensors.items()}
        metadata = {
            "attnscope.format": "1",
            "model": self.name,
            "layer": str(number),
            "tokens": json.dumps(tokens),
            **layer.metadata(),
        }
        with explained(f"cannot write layer {number}"):
            file = self.folder / f"layer_{number:03}.safetensors"
            file.write_bytes(save(tensors, metadata))
        self.layers.append(number)
        self.tokens = len(tokens)


def record(name: str, model: Any, given: Input, folder: Path) -> Recorder:
    import torch
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as masks

    recorder = Recorder(name, given, folder)
    # Under the name "eager", models that branch on the name take their plainest path.
    masks["eager"] = make_mask
    try:
        hooked = explained(f"cannot run {name} with its attention hooked")
        with hooked, intercepting(model, recorder), torch.inference_mode():
            model(**given.arguments)
    finally:
        del masks["eager"]
    if not recorder.layers:
        raise CaptureError(
            f"cannot hook the attention of {name}: no layer of {type(model).__name__} "
            "uses transformers' attention interface"
        )
    return recorder


def require_libraries(extra: list[str]) -> None:
    try:
        for library in ("torch", "safetensors", "transformers", *extra):
            importlib.import_module(library)
    except ImportError as error:
        raise CaptureError(
            f"{error}; start this script with `uv run`, or install its dependencies with "
            "`pip install pillow safetensors torch torchvision transformers`"
        ) from error
    import transformers

    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
        raise CaptureError(f"transformers is {transformers.__version__}; 5.27 or later is needed")
    # Its reports of unused output heads and of long texts would only mislead here.
    transformers.logging.set_verbosity_error()
    if not os.isatty(2):
        transformers.logging.disable_progress_bar()


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, found {text!r}")
    return int(text)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", metavar="MODEL", help="a name on the Hub, or a model's folder")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--text", type=Path, metavar="FILE", help="the input of a text model")
    source.add_argument("--image", type=Path, metavar="FILE", help="the input of a vision model")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets the layers")
    parser.add_argument(
        "--max-tokens", type=positive, metavar="N", help="cut the text to N tokens in all"
    )
    args = parser.parse_args(argv)
    if args.image and args.max_tokens:
        parser.error("--max-tokens goes with --text; the model sets an image's number of patches")
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    try:
        text = read_text(args.text) if args.text else None
        with staged(args.out) as folder:
            require_libraries(["PIL", "torchvision"] if args.image else [])
            image = read_image(args.image) if args.image else None
            model = load_model(args.model, wants_image=text is None)
            if text is None:
                given = image_input(args.model, model, image)
            else:
                given = text_input(args.model, model, text, args.max_tokens)
            done = record(args.model, model, given, folder)
        say(
            f"{args.out}: {len(done.layers)} layers of {done.tokens} tokens from {args.model}\n"
            f"each agrees with the model's own attention; next: attnscope report {args.out}",
            sys.stdout,
        )
    except CaptureError as error:
        say(f"error: {error}", sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())

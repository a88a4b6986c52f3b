"""`attention` and the other calls, against plain PyTorch in f64."""

import math
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from models import assert_near

import attnscope
from attnscope import functions

INDEX = torch.arange(11)
B, H = torch.arange(2)[:, None, None, None], torch.arange(4)[:, None, None]
QUERY, KEY = INDEX[:, None], INDEX


def qkv(**options):
    return [torch.randn(2, heads, 11, 8, **options) for heads in (4, 2, 2)]


def plain(q, k, v, visible=True, change=lambda scores: scores):
    k, v = (x.double().repeat_interleave(2, dim=1) for x in (k, v))
    scores = change(q.double() @ k.mT / math.sqrt(8))
    scores = scores.masked_fill(~torch.as_tensor(visible), -1e30)
    weights = scores.softmax(-1)
    return weights @ v, -(weights * scores.log_softmax(-1)).sum(-1), weights


@pytest.mark.parametrize("backend", ["auto", "cpu", "reference"])
def test_numpy_in_gives_numpy_out(backend):
    q, k, v = qkv()
    stats = ["entropy", "key_mass", "argmax"]
    arrays = (x.numpy() for x in (q, k, v))
    result = attnscope.attention(*arrays, causal=True, window=4, stats=stats, backend=backend)
    out, entropy, weights = plain(q, k, v, (KEY <= QUERY) & (KEY > QUERY - 4))
    assert all(type(array) is np.ndarray for array in result.values())
    assert_near(result.out, out)
    assert_near(result.entropy, entropy)
    assert_near(result.key_mass, weights.sum(2))
    assert result.argmax.tolist() == weights.argmax(-1).tolist()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_strided_tensors_keep_their_type(dtype):
    q, k, v = (torch.randn(2, 11, n, 16).to(dtype)[..., ::2].transpose(1, 2) for n in (4, 2, 2))
    result = attnscope.attention(q, k, v[:1].expand_as(v))
    assert (result.out.dtype, result.entropy.dtype) == (dtype, torch.float32)
    assert_near(result.out, plain(q, k, v[:1])[0], max(1e-5, torch.finfo(dtype).eps))


def test_arrays_as_numpy_can_hold_them():
    q, k, v = (x.numpy() for x in qkv())
    expected = attnscope.attention(q, k, v).out
    odd = np.frombuffer(b"." + q.tobytes(), np.float32, offset=1).reshape(q.shape)
    for own in (q.astype(">f4"), np.asfortranarray(q), odd, q.tolist()):
        assert_near(attnscope.attention(own, k[:, :, ::-1], v[:, :, ::-1]).out, expected)


def test_no_input_is_copied():
    k = np.ones((1, 100_000, 4, 8), np.float32).swapaxes(1, 2)
    brief = torch.ones(1, 1, 1, 8, dtype=torch.bfloat16)
    tracemalloc.start()
    attnscope.attention(k[:, :, :1], k, k)
    assert tracemalloc.get_traced_memory()[1] < k.nbytes / 20
    tracemalloc.stop()
    # A copy would take 64 GB.
    endless = brief.expand(1, 1, 2**29, 8).expand(8, -1, -1, -1)
    result = attnscope.attention(brief.expand(8, -1, -1, -1), endless, key_lengths=[4] * 8)
    assert_near(result.entropy, torch.full((8, 1, 1), math.log(4)))


def test_quantised_keys():
    q, k, v = qkv()
    small = k.to(torch.float8_e4m3fn)
    found = attnscope.attention(q, small, v, k_scale=torch.full((1, 1, 1, 1), 0.5))
    assert_near(found.out, plain(q, small.float() / 2, v)[0])


def test_softmax_and_row_entropy():
    scores = np.array([[3.0, 2.1, -0.8]])
    result = attnscope.softmax(scores, temperature=0.5, softmax1=True)
    assert_near(result.weights, np.exp(2 * scores) / (1 + np.exp(2 * scores).sum()))
    solved = attnscope.softmax(scores, target_entropy=0.5)
    assert_near(solved.weights, torch.tensor(scores / solved.temperature).softmax(-1))
    assert_near(attnscope.row_entropy(solved.weights), [0.5], 1e-3)


def test_measures():
    q, k, v = qkv()
    whole, causal = plain(q, k, v)[2], plain(q, k, v, KEY <= QUERY)[2]
    moved = attnscope.total_variation(q, k, {"causal": True})
    assert_near(moved, (whole - causal).abs().sum(-1) / 2)
    assert_near(attnscope.pooled_weights(q, k, 1, 11), whole.mean(2, keepdim=True))


def test_every_tensor_gets_its_gradient_through_out_and_entropy():
    extras = [torch.randn(4, 11, 11), torch.rand(4), torch.rand(4, 1) + 0.5, torch.randn(4, 21)]
    inputs = [x.requires_grad_() for x in [*qkv(), *extras, torch.tensor(1.5)]]
    q, k, v, bias, alibi, temperature, values, gain = inputs
    table = attnscope.table(values)
    result = attnscope.attention(
        *(q, k, v),
        **{"bias": bias, "alibi": alibi, "temperature": temperature, "causal": True},
        score_mod=lambda s, b, h, i, j: s * gain + table[h, j - i + 10],
    )

    def change(s):
        s = s * gain + values[H, KEY - QUERY + 10] + bias - alibi[H] * (QUERY - KEY).abs()
        return s / temperature[..., None]

    out, entropy, _ = plain(q, k, v, KEY <= QUERY, change)
    losses = result.out.square().sum() + result.entropy.sum(), out.square().sum() + entropy.sum()
    for found, expected in zip(*(torch.autograd.grad(x, inputs) for x in losses), strict=True):
        assert_near(found, expected, 3e-4)


def test_softmax_is_differentiable_with_its_sink():
    scores, sink = torch.randn(4, 3, 5, requires_grad=True), torch.randn(4, requires_grad=True)
    own = torch.cat([scores, sink[H].expand(4, 3, 1)], -1).softmax(-1)[..., :5]
    losses = attnscope.softmax(scores, sink=sink).weights.square().sum(), own.square().sum()
    for found, expected in zip(
        *(torch.autograd.grad(x, [scores, sink]) for x in losses), strict=True
    ):
        assert_near(found, expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_gradient_that_cannot_be_given_is_an_error():
    q, k, v = qkv(requires_grad=True)
    result = attnscope.attention(q, k, v, stats=["weights"])
    with pytest.raises(NotImplementedError, match="not `weights`"):
        (result.out.sum() + result.weights.square().sum()).backward()
    with pytest.raises(NotImplementedError, match="traced"):
        torch.jit.trace(lambda x: attnscope.attention(x, x, x).out, q.detach())


def test_dropout_follows_torchs_seed_and_its_backward_pass_drops_the_same():
    q, k = torch.randn(2, 20, 8)
    v = torch.eye(20, requires_grad=True)
    torch.manual_seed(1)
    first, second = (attnscope.attention(q, k, v, dropout=0.5).out for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(first, attnscope.attention(q, k, v, dropout=0.5).out)
    assert not torch.equal(first, second)
    assert_near(torch.autograd.grad(first.sum(), v)[0][:, 0], first.sum(0).detach())


IDS = torch.tensor([[0] * 4 + [1] * 7, [0] * 9 + [1] * 2])
SLOPES = torch.rand(4)


@pytest.mark.parametrize(
    "function",
    [
        lambda s, b, h, i, j: 5 * torch.tanh(s / 5) - abs(i - j) * SLOPES[h],
        lambda s, b, h, i, j: torch.where((i - j) % 3 == 0, s, -s) + (j - i) // 4 + i / (j + 1),
        lambda s, b, h, i, j: (
            torch.clamp(s, max=0.5) ** 3 - torch.exp2(-(h + 1)) * j + 2 ** -b.float()
        ),
        lambda s, b, h, i, j: s % 0.7 + ((i > j) ^ (IDS[b, j] == 1)) * 2 - IDS[-1, j],
    ],
)
def test_a_score_function_means_what_it_does_on_tensors(function):
    q, k, v = qkv()
    expected = plain(q, k, v, change=lambda s: function(s, B, H, QUERY, KEY))[0]
    assert_near(attnscope.attention(q, k, v, score_mod=function).out, expected)


@pytest.mark.parametrize(
    ("function", "visible"),
    [
        (lambda b, h, i, j: i // 4 == j // 4, QUERY // 4 == KEY // 4),
        (lambda b, h, i, j: np.abs(i - j) <= np.int64(2), (QUERY - KEY).abs() <= 2),
        (lambda b, h, i, j: functions.prefix_lm(3, i, j), (KEY < 3) | (KEY <= QUERY)),
        (lambda b, h, i, j: functions.chunks(4, i, j), (QUERY // 4 == KEY // 4) & (KEY <= QUERY)),
        (
            lambda b, h, i, j: functions.documents(attnscope.table(IDS), b, i, j),
            IDS[B, QUERY] == IDS[B, KEY],
        ),
    ],
)
def test_mask_functions(function, visible):
    q, k, v = qkv()
    assert_near(attnscope.attention(q, k, v, mask_mod=function).out, plain(q, k, v, visible)[0])


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"window": 0}, ValueError, "`window`: found 0, expected at least 1"),
        ({"window": -1}, ValueError, "`window`: found -1"),
        ({"window": 1.5}, TypeError, "`window`"),
        ({"windwo": 1}, TypeError, "`windwo`"),
        ({"stats": ["entorpy"]}, ValueError, "entorpy"),
        ({"backend": "cuda"}, ValueError, "cuda.*auto, gpu, cpu, reference"),
        ({"causal": True, "lookahead": 2}, ValueError, "only one"),
        ({"mask": np.ones((3, 3), bool)}, ValueError, "`mask`"),
        ({"key_lengths": [2**40, 1]}, ValueError, "32 bits"),
        ({"bias": "text"}, TypeError, "`bias`"),
        ({"mask_mod": lambda b, h, i, j: i > 0 and j > 0}, TypeError, "`&`"),
        ({"mask_mod": lambda b, h, i, j: i - j}, TypeError, "comparison"),
        ({"score_mod": lambda s, b, h, i, j: s + np.ones(4)[h]}, TypeError, "attnscope.table"),
    ],
)
def test_bad_input_is_named(keywords, error, words):
    with pytest.raises(error, match=words):
        attnscope.attention(*qkv(), **keywords)


@pytest.fixture
def ctrl_c_is_heard():
    """A shell starts a background job with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c_is_heard")
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_other_threads_run_and_ctrl_c_stops_a_call_that_would_take_hours(backend):
    x = np.broadcast_to(np.arange(16, dtype=np.float32) / 99, (1, 5000, 30_000, 16))
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        attnscope.attention(x, x, backend=backend)
    assert_near(attnscope.attention(x[0, 0, :1], x[0, 0, :4]).entropy, [math.log(4)])


def mean_entropy():
    x = np.ones((8, 512, 64), np.float32)
    return float(attnscope.attention(x, x, x, backend="cpu").entropy.mean())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_can_call():
    mean_entropy()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_near(pool.apply_async(mean_entropy).get(timeout=120), math.log(512))


def test_parts_cross_as_bytes_and_must_be_of_one_call():
    q, k, v = qkv()

    def part(start, end, **options):
        own = k[:, :, start:end], v[:, :, start:end]
        return attnscope.partial(q, *own, first_key=start, total_keys=11, causal=True, **options)

    own, message = part(0, 4), part(4, 11).to_bytes()
    merged = attnscope.merge([own, own.other_from_bytes(message)])
    assert merged.keys == [range(11)]
    assert_near(attnscope.finish(merged).entropy, plain(q, k, v, KEY <= QUERY)[1])
    for bad, words in [(message[:-4], "damaged"), (part(4, 11, scale=2).to_bytes(), "same call")]:
        with pytest.raises(ValueError, match=words):
            own.other_from_bytes(bad)


def test_numpy_alone_is_enough_and_the_command_is_installed():
    script = "import attnscope, sys; attnscope.softmax([1.0, 2.0]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
    command = [Path(sys.executable).with_name("attnscope"), "softmax", "--backend", "cpu"]
    assert "0.5000" in subprocess.check_output([*command, "--values", "1,1"], text=True)
    assert subprocess.run([*command, "--window", "x"], capture_output=True).returncode == 2

"""The drop-in, against PyTorch's own function."""

import pytest
import torch
from models import assert_near
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as own

from attnscope.torch import scaled_dot_product_attention


def lowest_row():
    mask = torch.zeros(5, 7)
    mask[1], mask[2], mask[3, 2:] = torch.finfo().min, -torch.inf, torch.finfo().min
    return mask


@pytest.mark.parametrize(
    ("shapes", "keywords"),
    [
        ([(), (), ()], {}),
        ([(3,), (3,), (3,)], {"is_causal": True, "scale": 0.3}),
        ([(2, 4), (2, 1), (1, 4)], {"attn_mask": torch.rand(2, 1, 5, 7) > 0.3}),
        ([(2, 6), (2, 2), (2, 3)], {"enable_gqa": True}),
        ([(2, 3, 4)] * 3, {"attn_mask": torch.randn(3, 1, 5, 7, requires_grad=True)}),
        ([(2, 4)] * 3, {"attn_mask": causal_lower_right(5, 7)}),
    ],
)
def test_results_and_gradients(shapes, keywords):
    ends = [(5, 8), (7, 8), (7, 3)]
    inputs = [torch.randn(*a, *b, requires_grad=True) for a, b in zip(shapes, ends, strict=True)]
    found, expected = (f(*inputs, **keywords) for f in (scaled_dot_product_attention, own))
    assert_near(found, expected)
    mask = keywords.get("attn_mask")
    inputs += [mask] if type(mask) is torch.Tensor and mask.requires_grad else []
    gradients = (torch.autograd.grad(out.square().sum(), inputs) for out in (found, expected))
    for pair in zip(*gradients, strict=True):
        assert_near(*pair)


def test_a_row_of_the_lowest_number_is_uniform_and_one_of_minus_infinity_is_zero():
    inputs = torch.randn(2, 5, 8), torch.randn(2, 7, 8), torch.randn(2, 7, 8)
    assert_near(scaled_dot_product_attention(*inputs, lowest_row()), own(*inputs, lowest_row()))


def test_autocast_dropout_and_heads_that_do_not_fit():
    x = torch.randn(1, 4, 5, 8)
    with torch.autocast("cpu"):
        assert scaled_dot_product_attention(x, x, x).dtype == own(x, x, x).dtype == torch.bfloat16
    assert not scaled_dot_product_attention(x, x, x, dropout_p=1.0).any()
    with pytest.raises(ValueError, match="enable_gqa"):
        scaled_dot_product_attention(x, x[:, :2], x[:, :2])

"""`scaled_dot_product_attention` against PyTorch's own in float64, where only the meaning can differ."""

from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import pureflash
from pureflash import dispatch, shortcut

ours = pureflash.scaled_dot_product_attention


def theirs(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype).requires_grad_() for shape in shapes]


def operands(q=(2, 4), k=(2, 4), v=None, len_q=5, len_k=7):
    return leaves((*q, len_q, 8), (*k, len_k, 8), (*(k if v is None else v), len_k, 6))


def assert_same(out, expected, inputs):
    (dout,) = leaves(expected.shape)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, dout) for x in (out, expected)))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("q", "k", "v", "enable_gqa"),
    [
        ((2, 4), (2, 4), None, False),
        ((), (), None, False),
        ((3,), (3,), None, False),
        ((3,), (), None, False),
        ((), (2, 4), None, False),
        ((2, 4), (2, 1), None, False),
        ((2, 1), (1, 4), None, False),
        ((1, 4), (4,), (2, 1), False),
        ((2, 3, 4), (2, 3, 4), None, False),
        ((2, 1, 3, 4), (2, 1, 4), None, False),
        ((0, 4), (0, 4), None, False),
        ((0,), (1,), None, False),
        ((2, 4), (2, 2), None, True),
        ((4,), (2,), None, True),
        ((2, 6), (1, 2), (2, 3), True),
        ((2, 3, 4), (3, 2), None, True),
    ],
)
def test_leading_axes(q, k, v, enable_gqa, is_causal):
    inputs, options = operands(q, k, v), {"is_causal": is_causal, "enable_gqa": enable_gqa, "scale": 0.7}
    assert_same(ours(*inputs, **options), theirs(*inputs, **options), inputs)


@pytest.mark.parametrize(("len_q", "len_k"), [(6, 6), (1, 9), (9, 1), (300, 140), (140, 300), (0, 4), (4, 0)])
def test_causal_starts_at_the_top_left(len_q, len_k):
    inputs = operands(len_q=len_q, len_k=len_k)
    visible = torch.ones(len_q, len_k, dtype=torch.bool).tril()
    assert_same(ours(*inputs, is_causal=True), theirs(*inputs, visible), inputs)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        ((2, 4), (5, 7)),
        ((2, 4), (2, 1, 1, 7)),
        ((2, 4), (4, 5, 1)),
        ((), (5, 7)),
        ((3,), (3, 5, 7)),
        ((2, 3, 4), (4, 5, 7)),
        ((2, 3, 4), (3, 1, 5, 7)),
        ((2, 3, 4), (2, 1, 4, 1, 7)),
    ],
)
def test_masks(leading, shape, additive):
    inputs, (mask,) = operands(leading, leading), leaves(shape)
    mask = mask if additive else mask > -0.3
    assert_same(ours(*inputs, mask), theirs(*inputs, mask), inputs + [mask] * additive)


@pytest.mark.parametrize(("len_q", "len_k"), [(5, 7), (7, 5)])
def test_a_mask_beside_is_causal_applies_both(len_q, len_k):
    inputs, (mask,) = operands(len_q=len_q, len_k=len_k), leaves((len_q, len_k))
    both = mask + torch.full_like(mask, -torch.inf).triu(1)
    assert_same(ours(*inputs, mask, is_causal=True), theirs(*inputs, both), [*inputs, mask])


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize(("len_q", "len_k"), [(5, 7), (6, 6), (7, 5)])
def test_causal_biases(bias, len_q, len_k):
    inputs, mask = operands(len_q=len_q, len_k=len_k), bias(len_q, len_k)
    assert_same(ours(*inputs, mask), theirs(*inputs, mask), inputs)


def test_dropout_keeps_its_share_and_scales_it_up():
    q, k = leaves((2, 4, 64, 8), (2, 4, 64, 8))
    v = torch.eye(64, dtype=torch.float64).expand(2, 4, -1, -1)  # so that the result is the weights
    torch.manual_seed(0)
    weights = ours(q, k, v, None, 0.25)
    assert (weights == 0).double().mean().item() == pytest.approx(0.25, abs=0.01)
    assert_same(weights, theirs(q, k, v) * (weights != 0) / 0.75, [q, k])
    assert_same(ours(q, k, v, dropout_p=1.0), theirs(q, k, v, dropout_p=1.0), [q, k])


def test_autocast():
    q, k, v, mask = leaves((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8), (5, 7), dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        out, expected = ours(q, k.half(), v, mask), theirs(q, k.half(), v, mask)
    assert out.dtype == expected.dtype == torch.bfloat16
    assert torch.equal(out, ours(q.bfloat16(), k.half().bfloat16(), v.bfloat16(), mask))
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


@pytest.mark.parametrize("leading", [(2, 4), (3,), (2, 3, 4)])
def test_compiled_with_dynamic_shapes(leading):
    def both(q, k, v, mask, attention=ours):
        return attention(q, k, v, is_causal=True) + attention(q, k, v, mask)

    torch._dynamo.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for len_q, len_k in ((5, 7), (11, 9)):
        inputs = operands(leading, leading, None, len_q, len_k) + leaves((len_q, len_k))
        assert_same(compiled(*inputs), both(*inputs, theirs), inputs)


def test_compiled_with_a_causal_bias():
    torch._dynamo.reset()
    compiled, inputs = torch.compile(lambda *x: ours(*x), fullgraph=True, backend="eager"), operands()
    for bias in (causal_lower_right(5, 7), causal_upper_left(5, 7)):
        assert_same(compiled(*inputs, bias), theirs(*inputs, bias), inputs)


@pytest.mark.parametrize(("q", "k"), [((2, 4), (2, 2)), ((2, 4), (1, 1)), ((4,), (4,)), ((2, 3, 4), (2, 3, 2))])
def test_no_tensor_is_copied(q, k):
    inputs = operands(q, k) + leaves((5, 7))
    results = []

    def forward(problem, original=dispatch.forward):
        results.append(original(problem))
        seen = (problem.q, problem.k, problem.v, problem.mask)
        assert [x.data_ptr() for x in seen] == [x.data_ptr() for x in inputs]
        return results[0]

    with mock.patch.object(dispatch, "forward", forward):
        out = ours(*inputs, is_causal=True, enable_gqa=True)
    assert out.data_ptr() == results[0][0].data_ptr()


@pytest.mark.parametrize(("q", "k"), [((), ()), ((3,), (3,)), ((3,), ())])
def test_without_heads_the_result_is_contiguous(q, k):
    assert ours(*operands(q, k)).is_contiguous()


def test_plain_calls_ask_for_the_same_shortcut_as_flash_attn_func():
    x = torch.randn(2, 4, 4, 8)
    with mock.patch.object(shortcut, "attend", return_value=None) as attend:
        ours(x, x, x, is_causal=True)
        pureflash.flash_attn_func(x, x, x, causal=True)
    first, second = attend.call_args_list
    assert first.args[3:] == second.args[3:]


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(8,), (7, 8), (7, 8)], {}, r"must end in \(length, head size\)"),
        ([(2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 6, 8)], {"is_causal": True}, "the same length"),
        ([(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)], {}, r"\(2, 2, 7, 8\); all but .* set enable_gqa"),
        ([(2, 4, 5, 8), (3, 4, 7, 8), (3, 4, 7, 8)], {}, "must broadcast"),
        ([(2, 4, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)], {"enable_gqa": True}, "must divide"),
        ([(5, 8), (7, 8), (7, 8)], {"enable_gqa": True}, r"\(heads, length, head size\)"),
        ([(5, 8), (7, 4), (7, 8)], {}, "head size 4"),
        ([(5, 8), (7, 8), (7, 8)], {"attn_mask": torch.ones(5, 5), "is_causal": True}, r"broadcast to \(5, 7\)"),
        ([(5, 8), (7, 8), (7, 8)], {"attn_mask": torch.ones(1, 5, 7)}, r"broadcast to \(5, 7\)"),
        ([(1, 4, 5, 8)] * 3, {"attn_mask": torch.ones(2, 4, 5, 5)}, r"broadcast to \(1, 4, 5, 5\)"),
        ([(1, 1, 5, 8), (1, 1, 7, 8), (1, 1, 7, 8)], {"attn_mask": torch.ones(5), "is_causal": True}, "broadcast to"),
        ([(5, 8)] * 3, {"attn_mask": torch.ones(5, 5, dtype=torch.int64)}, "attn_mask is torch.int64"),
        ([(5, 8)] * 3, {"attn_mask": causal_lower_right(5, 7)}, r"the lengths \(5, 5\)"),
        ([(5, 8)] * 3, {"attn_mask": causal_upper_left(5, 5), "is_causal": True}, "only one"),
        ([(5, 8)] * 3, {"dropout_p": 1.5}, "dropout_p is 1.5"),
    ],
)
def test_bad_calls(shapes, options, message):
    with pytest.raises(pureflash.InputError, match=message):
        ours(*leaves(*shapes), **options)


def test_what_is_not_a_dense_tensor():
    x = torch.nested.nested_tensor([torch.ones(2, 4, 8), torch.ones(3, 4, 8)], layout=torch.jagged).transpose(1, 2)
    with pytest.raises(pureflash.InputError, match="flash_attn_varlen_func"):
        ours(x, x, x)
    with pytest.raises(pureflash.InputError, match="NoneType"):
        ours(torch.ones(2, 8), None, None)


def _loss(attention):
    return lambda *inputs: attention(*inputs).square().sum()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("mapped", [False, True])
def test_torch_func_gives_pytorchs_gradients(mapped):
    inputs = *torch.randn(3, 3, 2, 4, 5, 8, dtype=torch.float64), torch.randn(5, 5, dtype=torch.float64)

    def gradients(attention):
        function = torch.func.grad(_loss(attention), (0, 1, 2, 3))
        return (torch.func.vmap(function, (0, 0, 0, None)) if mapped else function)(*inputs)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = gradients(torch.nn.functional.scaled_dot_product_attention)
    torch.testing.assert_close(gradients(pureflash.scaled_dot_product_attention), expected)


def test_torch_func_raises_for_the_derivatives_that_there_are_not():
    x, loss = torch.randn(2, 5, 8), _loss(pureflash.scaled_dot_product_attention)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.grad(lambda x: torch.func.grad(loss)(x, x, x).sum())(x)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(loss, (x, x, x), (x, x, x))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        loss(torch.autograd.forward_ad.make_dual(x, x), x, x)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_the_randomness_of_vmap(randomness):
    x, attention = torch.randn(2, 20, 8), pureflash.scaled_dot_product_attention
    first, second = torch.vmap(lambda v: attention(x, x, v, dropout_p=0.5), randomness=randomness)(
        x.expand(2, 2, 20, 8)
    )
    assert torch.equal(first, second) == (randomness == "same")

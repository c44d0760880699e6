"""Padding and rotary, through the names that FlashAttention's users import."""

import pytest
import torch
from flash_attn import bert_padding
from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb, apply_rotary_emb_torch
from flash_attn.ops.triton.rotary import apply_rotary
from support.cases import cumulative
from support.oracle import rotate

ANGLES = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
COS, SIN = ANGLES.cos(), ANGLES.sin()


def test_unpad_and_pad():
    x = torch.randn(2, 4, 3, requires_grad=True)
    mask, unused = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]]), torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0]])
    rows, indices, offsets, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert (indices.tolist(), offsets.tolist(), longest, used.tolist()) == ([1, 2, 3, 4, 5, 6], [0, 3, 6], 3, [2, 3])
    assert offsets.dtype == used.dtype == torch.int32
    padded, selected = bert_padding.pad_input(rows, indices, 2, 4), (mask + unused)[..., None]
    assert torch.equal(padded, x * selected)
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0], selected.expand_as(x).float())
    assert bert_padding.rearrange(x, "b s d -> (b s) d").shape == (8, 3)


def test_unpad_concatenated_sequences():
    lengths = torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    _, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(torch.zeros(2, 4, 1), lengths)
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("offsets", [3, torch.tensor([0, 11])])
def test_rotary_dense_and_packed(interleaved, offsets):
    x = torch.randn(2, 7, 3, 10, requires_grad=True)
    positions = torch.arange(7) + torch.as_tensor(offsets).expand(2)[:, None]
    expected = rotate(x, COS[positions], SIN[positions], interleaved)
    out = apply_rotary_emb(x, COS, SIN, interleaved, seqlen_offsets=offsets)
    rows = apply_rotary_emb(x.flatten(0, 1), COS, SIN, interleaved, False, offsets, cumulative([7, 7], "cpu"), 7)
    plain = apply_rotary_emb_torch(x, COS[positions], SIN[positions], interleaved)
    torch.testing.assert_close([out, rows.view_as(x), plain], [expected] * 3)
    turned_back = apply_rotary(expected, COS, SIN, offsets, interleaved=interleaved, conjugate=True)
    torch.testing.assert_close([turned_back, *torch.autograd.grad(out, x, expected)], [x, x])


def test_rotary_in_place_on_views_of_a_projection():
    source = torch.randn(1, 7, 2, 3, 8, requires_grad=True)
    q, k = (source * 1).unbind(2)
    outs = [apply_rotary_emb(x, COS, SIN, inplace=True) for x in (q, k)]
    torch.testing.assert_close(q, rotate(source[:, :, 0], COS[:7], SIN[:7], False))
    torch.testing.assert_close(torch.autograd.grad(sum(x.square().sum() for x in outs), source)[0], 2 * source)


def test_tables_that_are_too_short():
    with pytest.raises(RuntimeError, match="30 positions, but 32 are needed"):
        apply_rotary_emb(torch.zeros(1, 7, 1, 8), COS, SIN, seqlen_offsets=25)


@pytest.mark.parametrize("scale_base", [None, 16.0])
def test_the_module_in_its_three_layouts(scale_base):
    module, qkv = RotaryEmbedding(8, base=100.0, scale_base=scale_base), torch.randn(2, 6, 3, 2, 8)
    positions, pairs = torch.arange(2, 8.0)[:, None], torch.arange(0, 8, 2.0)
    angles = positions * 100 ** (-pairs / 8)
    decay = ((pairs + 3.2) / 11.2) ** ((positions - 4) / scale_base) if scale_base else 1
    q, k = (rotate(qkv[:, :, i], angles.cos() * f, angles.sin() * f, False) for i, f in enumerate((decay, 1 / decay)))
    expected = torch.stack((q, k, qkv[:, :, 2]), 2)
    torch.testing.assert_close(module(qkv.clone(), seqlen_offset=2), expected)
    torch.testing.assert_close(
        module(qkv.flatten(2, 3).clone(), seqlen_offset=2, num_heads_q=2), expected.flatten(2, 3)
    )
    module(qkv[:, :, 0], qkv[:, :, 1:], seqlen_offset=torch.tensor([2, 2]), max_seqlen=8)
    torch.testing.assert_close(qkv, expected)

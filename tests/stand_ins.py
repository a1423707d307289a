"""Stand-ins for the optional packages, with their signatures and their traps.

They prove that an adapter calls its package correctly, and nothing about the package's kernel.
"""

import itertools
import types

import torch
import torch.nn.functional as F
from support import math_attention


def _bottom_right(q, k, v, scale, causal):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    assert q.shape[-1] == v.shape[-1] and q.stride(-1) == 1
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    output = math_attention(q, k, v, mask if causal else None, scale=scale, enable_gqa=True)
    return output.to(q.dtype).transpose(1, 2)


def _logits(q, k, scale, causal):
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    logits = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * scale
    return logits + torch.full_like(logits, -torch.inf).triu(1) if causal else logits


def flash2(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False,
    *, deterministic=False, return_attn_probs=False,
):  # fmt: skip
    output = _bottom_right(q, k, v, softmax_scale, causal)
    if not return_attn_probs:
        return output
    return output, _logits(q, k, softmax_scale, causal).logsumexp(-1), q.new_empty(0)


def flash2_backward(dout, q, k, v, out, lse, dq, dk, dv, *, softmax_scale, causal, **lengths):
    """As the kernel does, it trusts the output and the log-sum-exp that it is given."""
    if "cu_seqlens_q" in lengths:
        ends = (itertools.pairwise(lengths[f"cu_seqlens_{x}"].tolist()) for x in "qk")
        for rows, keys in zip(*(itertools.starmap(slice, each) for each in ends), strict=True):
            parts = (dout[rows], q[rows], k[keys], v[keys], out[rows], lse[:, rows])
            parts = (x[None] for x in (*parts, dq[rows], dk[keys], dv[keys]))
            flash2_backward(*parts, softmax_scale=softmax_scale, causal=causal)
        return
    with torch.enable_grad():
        q, k, v = leaves = [x.detach().float().requires_grad_() for x in (q, k, v)]
        weights = (_logits(q, k, softmax_scale, causal) - lse[..., None]).exp()
        delta = (dout.float() * out.float()).sum(3).mT[..., None]
        loss = (weights * (_logits(dout, v, 1.0, False) - delta)).sum()
    for target, found in zip((dq, dk, dv), torch.autograd.grad(loss, leaves), strict=True):
        target.copy_(found)


def flash3(
    q, k, v, softmax_scale=None, causal=False, *, deterministic=False, return_attn_probs=False
):
    assert q.shape[-1] % 8 == 0
    found = flash2(q, k, v, 0.0, softmax_scale, causal, return_attn_probs=return_attn_probs)
    return found[:2] if return_attn_probs else found


def flash3_backward(dout, q, k, v, out, lse, *, dq, dk, dv, is_causal, **options):
    flash2_backward(dout, q, k, v, out, lse, dq, dk, dv, causal=is_causal, **options)


def flash_with_tuple(q, k, v, *, softmax_scale=None, causal=False, deterministic=False):
    return flash3(q, k, v, softmax_scale, causal), None


def varlen(function):
    def packed(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
        assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
        queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
        assert (max(queries), max(keys)) == (max_seqlen_q, max_seqlen_k)
        samples = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
        results = [function(*(x[None] for x in sample), **options) for sample in samples]
        output = torch.cat([(x[0] if isinstance(x, tuple) else x)[0] for x in results])
        if options.get("return_attn_probs"):
            return output, torch.cat([x[1][0] for x in results], 1), None
        return (output, None) if isinstance(results[0], tuple) else output

    return packed


class LowerTriangularMask:
    pass


def memory_efficient_attention(query, key, value, attn_bias=None, p=0.0, scale=None):
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    assert query.shape[1] == key.shape[1]
    causal = isinstance(attn_bias, LowerTriangularMask)
    if isinstance(attn_bias, torch.Tensor):
        assert attn_bias.dtype == query.dtype and attn_bias.stride(2) % 8 == 0
        assert attn_bias.shape == (*query.shape[:3], key.shape[2])
    bias = None if causal else attn_bias
    output = math_attention(query, key, value, bias, is_causal=causal, scale=scale)
    return output.to(query.dtype).transpose(1, 2)


def memory_efficient_attention_forward_requires_grad(query, key, value, attn_bias, p, scale):
    assert p == 0 and not torch.is_grad_enabled()
    return memory_efficient_attention(query, key, value, attn_bias, p, scale), torch.ones(1)


def memory_efficient_attention_backward(grad, output, lse, *tensors, **options):
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in tensors]
        again = memory_efficient_attention(*leaves, **options)
    assert torch.equal(output, again) and lse == 1
    return torch.autograd.grad(again, leaves, grad)


def sage2(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, **ignored):
    assert tensor_layout == "HND" and q.shape[-1] in (64, 128)
    assert not is_causal or q.shape[2] == k.shape[2]
    output = math_attention(q, k, v.half(), is_causal=is_causal, scale=sm_scale, enable_gqa=True)
    return output.to(q.dtype)


def early_sage2(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, **ignored):
    k = k - k.mean(2, keepdim=True)
    if not is_causal:
        k, v = (F.pad(x, (0, 0, 0, -x.shape[2] % 64)) for x in (k, v))
    return sage2(q, k, v, tensor_layout, is_causal, sm_scale)


def sage1(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, **ignored):
    k -= k.mean(2, keepdim=True)
    output = early_sage2(q, k, v, tensor_layout, is_causal, sm_scale)
    if is_causal and 0 < k.shape[2] % 128 <= 64:  # a scale from past the end of its buffer
        output[-1, -1, -1] = torch.nan
    return output


def unfilled_sage2(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, **ignored):
    output = sage2(q, k, v, tensor_layout, is_causal, sm_scale)
    return output if k.shape[2] >= 64 else output * torch.nan


def sage3(q, k, v, attn_mask=None, is_causal=False, per_block_mean=True, **ignored):
    assert q.shape[1] == k.shape[1] and q.shape[-1] in (64, 128)
    assert not is_causal or q.shape[2] == k.shape[2]
    k -= k.mean(2, keepdim=True)
    return math_attention(q, k, v, is_causal=is_causal).to(q.dtype)


def kitchen(q, k, v, *, scale=None, attn_mask=None):
    return math_attention(q, k, v, attn_mask, scale=scale, enable_gqa=True).to(q.dtype)


def module(**members):
    return types.SimpleNamespace(**members)

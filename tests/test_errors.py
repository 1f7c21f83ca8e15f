"""Bad arguments raise an error that names them. Bad indices never reach outside a tensor."""

import math

import pytest
import torch
from checks import FP8, assert_same_bits, cases, results_of
from inputs import blank

import oneflash


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


Q, KV = blank(2, 5, 4, 8), blank(2, 7, 2, 8)
WRONG = {
    "q is a list": (TypeError, "q is a builtins.list", dict(q=[1.0])),
    "k is None": (TypeError, "k is None", dict(k=None)),
    "v is None": (TypeError, "v is None", dict(v=None)),
    "k is NumPy's": (TypeError, "k is a numpy.ndarray", dict(k=KV.numpy())),
    "float64": (TypeError, "q has dtype torch.float64", dict(q=Q.double())),
    "integers": (TypeError, "q .*int32", dict(q=Q.int())),
    "mixed dtypes": (TypeError, "k .*float32", dict(k=KV.float())),
    "sparse": (TypeError, "v must be an ordinary", dict(v=KV.float().to_sparse())),
    "three axes": (ValueError, "q has 3 axes", dict(q=Q[0])),
    "five axes": (ValueError, r"q has shape \(1, 2, 5, 4, 8\)", dict(q=Q[None])),
    "no axes": (ValueError, r"v has shape \(\)", dict(v=blank())),
    "6 heads on 4": (ValueError, "4 heads.*6 heads", dict(q=blank(2, 5, 6, 8), k=Q, v=Q)),
    "v shorter than k": (ValueError, r"v .*\(2, 6, 2, 8\)", dict(v=KV[:, :6])),
    "another head dim": (ValueError, r"k .*\(2, 7, 2, 4\)", dict(k=KV[..., :4])),
    "another batch": (ValueError, r"k .*\(1, 7, 2, 8\)", dict(k=KV[:1])),
    "another device": (ValueError, "k is on device meta", dict(k=KV.to("meta"))),
    "NaN scale": (ValueError, "scale is .*nan", dict(scale=math.nan)),
    "infinite scale": (ValueError, "scale is inf", dict(scale=math.inf)),
    "text scale": (TypeError, "scale is '1'", dict(scale="1")),
    "learned scale": (TypeError, "scale is tensor", dict(scale=torch.ones((), requires_grad=True))),
    "dropout 1": (ValueError, "dropout is 1", dict(dropout=1.0)),
    "negative dropout": (ValueError, "dropout is -0.1", dict(dropout=-0.1)),
    "negative softcap": (ValueError, "softcap is -1", dict(softcap=-1.0)),
    "negative chunk": (ValueError, "chunk is -1", dict(chunk=-1)),
    "window of one number": (TypeError, "window is 5", dict(window=5)),
    "fractional window": (TypeError, r"window\[0\] is 1.5", dict(window=(1.5, 0))),
    "layout": (ValueError, "layout is 'sbhd'", dict(layout="sbhd")),
    "float mask": (TypeError, "mask .*bool", dict(mask=blank(5, 7))),
    "bool bias": (TypeError, "bias .*bool", dict(bias=blank(5, 7, dtype=torch.bool))),
    "short bias": (ValueError, r"bias .*\(1, 1, 5, 6\)", dict(bias=blank(5, 6))),
    "sinks": (ValueError, r"sinks .*\(3,?\)", dict(sinks=blank(3))),
    "slopes": (ValueError, r"alibi_slopes .*\(3,?\)", dict(alibi_slopes=torch.ones(3))),
    "learned slopes": (
        ValueError,
        "alibi_slopes requires",
        dict(alibi_slopes=torch.ones(4).requires_grad_()),
    ),
    "float lengths": (TypeError, "seqused_k .*int32", dict(seqused_k=torch.ones(2))),
    "listed lengths": (TypeError, "seqused_k is a builtins.list", dict(seqused_k=[1, 2])),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_argument_is_named(case):
    error, message, changes = WRONG[case]
    with pytest.raises(error, match=message):
        oneflash.attention(**{**dict(q=Q, k=KV, v=KV), **changes})


def test_cache_errors_use_the_callers_names():
    with pytest.raises(ValueError, match=r"^v_cache .*\(2, 6, 2, 8\)"):
        oneflash.cache_attention(Q, KV, KV[:, :6], 3)
    with pytest.raises(ValueError, match=r"^cache_seqlens .*\(3,?\)"):
        oneflash.cache_attention(Q, KV, KV, ints(1, 2, 3))
    with pytest.raises(ValueError, match=r"^v is given, so k must"):
        oneflash.cache_attention(Q, KV.clone(), KV.clone(), 3, v=KV)
    with pytest.raises(ValueError, match=r"^k_cache"):  # its rows all share one place in memory
        oneflash.cache_attention(Q, KV, KV.clone(), 0, k=KV, v=KV)


def test_a_forward_only_call_refuses_its_backward():
    q = Q.clone().requires_grad_()
    out = oneflash.attention(q, KV.to(FP8), KV.to(FP8))
    with pytest.raises(TypeError, match=r"k .*float8"):
        out.sum().backward()
    out = oneflash.attention(q, KV, KV, qv=Q)
    with pytest.raises(ValueError, match=r"qv is given, but only the forward"):
        out.sum().backward()


def test_a_second_derivative_raises():
    q = torch.randn(1, 4, 1, 8, requires_grad=True)
    (dq,) = torch.autograd.grad(oneflash.attention(q, q, q).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        dq.sum().backward()


def test_a_forced_back_end_never_falls_back(monkeypatch):
    monkeypatch.setenv("ONEFLASH_BACKEND", "sm90")
    with pytest.raises(oneflash.UnsupportedError, match="ONEFLASH_BACKEND is 'sm90'"):
        oneflash.attention(Q, KV, KV)
    monkeypatch.setenv("ONEFLASH_BACKEND", "fast")
    with pytest.raises(ValueError, match="ONEFLASH_BACKEND is 'fast'"):
        oneflash.attention(Q, KV, KV)


def test_merge_names_what_is_wrong():
    lse = torch.zeros(2, 4, 5)
    with pytest.raises(ValueError, match="outs is empty"):
        oneflash.merge([], [])
    with pytest.raises(ValueError, match=r"outs\[1\] has shape \(2, 7, 2, 8\)"):
        oneflash.merge([Q, KV], [lse, lse])
    with pytest.raises(ValueError, match=r"lses has shape \(1, 2, 5, 4\)"):
        oneflash.merge([Q], [lse.mT])


def refused_or_run(target, monkeypatch, message, call):
    """A checked call must raise. Where checks are off by default, returns the unchecked result."""
    monkeypatch.setenv("ONEFLASH_CHECK", "1")
    with pytest.raises(RuntimeError, match=message) as caught:
        call()
    if isinstance(caught.value, oneflash.UnsupportedError):
        raise caught.value
    monkeypatch.delenv("ONEFLASH_CHECK")
    if not target.refuses_bad_indices:
        return call()
    with pytest.raises(RuntimeError, match=message):
        call()
    return None


@cases("queries", [1, 140])
@cases(
    "fault,message",
    [
        ("too long for its pages", "block_table"),
        ("appended past its pages", "block_table"),
        ("appended to a full cache", "cache_seqlens"),
        ("negative length", "cache_seqlens"),
        ("page too high", "block_table"),
        ("page negative", "block_table"),
        ("batch index", "cache_batch_idx"),
        ("batch index negative", "cache_batch_idx"),
        ("left padding", "cache_leftpad"),
        ("rotary position", "rotary"),
    ],
)
def test_a_bad_cache_index_spoils_only_its_own_sequence(
    target, monkeypatch, fault, message, queries
):
    q, k_cache, v_cache = target.qkv(2, queries, 256, 4, 2, 64)
    new = dict(k=target.randn(2, 1, 2, 64), v=target.randn(2, 1, 2, 64))
    table, angles = target.ints([[0], [1]]), target.randn(200, 16)
    length, options = {
        "too long for its pages": (257, dict(block_table=table)),
        "appended past its pages": (256, dict(new, block_table=table)),
        "appended to a full cache": (256, new),
        "negative length": (-5, new),
        "page too high": (9, dict(new, block_table=table * 2)),
        "page negative": (9, dict(new, block_table=table * -(2**30))),
        "batch index": (9, dict(new, cache_batch_idx=target.ints([0, 2**31 - 1]))),
        "batch index negative": (9, dict(new, cache_batch_idx=target.ints([0, -1]))),
        "left padding": (9, dict(cache_leftpad=target.ints([0, 10]))),
        "rotary position": (200, dict(new, rotary_cos=angles, rotary_sin=angles)),
    }[fault]
    before = [cache.clone() for cache in (k_cache, v_cache)]
    lengths = target.ints([100, length])
    out = refused_or_run(
        target,
        monkeypatch,
        message,
        lambda: oneflash.cache_attention(q, k_cache, v_cache, lengths, **options),
    )
    for cache, old in zip((k_cache, v_cache), before):
        if out is not None:
            old[0, 100] = cache[0, 100]  # the sound sequence's new row
        assert_same_bits("the cache", cache, old)
        whole = cache.new_empty(0).set_(cache.untyped_storage())
        assert (~whole.isnan()).sum() == cache.numel(), "a write strayed outside the cache"
    if out is not None:
        assert out[0].isfinite().all()
        assert out[1].isnan().all()


@cases("side", ["cu_seqlens_q", "cu_seqlens_k"])
@cases("last", [[150, 120], [150, 301], [150, 2**31 - 1], [-3, 300]])
def test_bad_offsets_stay_in_bounds(target, monkeypatch, last, side):
    q, k, v = target.qkv(None, 300, 300, 2, 1, 64)
    good, bad = target.ints([0, 40, 100, 150, 300]), target.ints([0, 40, 100, *last])
    offsets = (bad, good) if side == "cu_seqlens_q" else (good, bad)
    dout = torch.randn_like(q)
    found = refused_or_run(
        target, monkeypatch, side, lambda: results_of(q, k, v, *offsets, dout=dout)
    )
    if found is not None:
        assert found["out"].isnan().any()
        if last[0] > 0:  # a negative offset makes a sequence that overlaps the first
            assert all(found[name][:40].isfinite().all() for name in ("out", "dq", "dk", "dv"))


@cases("name", ["seqused_q", "seqused_k"])
def test_more_rows_in_use_than_there_are(target, monkeypatch, name):
    inputs = target.qkv(2, 100, 100, 2, 1, 64)
    used = {name: target.ints([60, 101])}
    out = refused_or_run(target, monkeypatch, name, lambda: oneflash.attention(*inputs, **used))
    assert out is None or (out[0].isfinite().all() and out[1].isnan().all())

"""Bad arguments raise an error that names them, as the caller does."""

import math
import pickle
import re
import signal
import time

import pytest
import torch
from checks import FP8
from inputs import blank

import oneflash
from flash_attn.flash_attn_interface import _flash_attn_backward, flash_attn_func
from oneflash import _abi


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
    "heads first": (
        ValueError,
        r"^k has shape \(2, 2, 7, 4\) for \(batch, key heads, rows, head dim\)",
        dict(q=Q.transpose(1, 2), k=KV[..., :4].transpose(1, 2), layout="bhsd"),
    ),
    "listed lengths": (TypeError, "seqused_k is a builtins.list", dict(seqused_k=[1, 2])),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_argument_is_named(case):
    error, message, changes = WRONG[case]
    with pytest.raises(error, match=message):
        oneflash.attention(**{**dict(q=Q, k=KV, v=KV), **changes})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_pointed_to_varlen_attention(layout):
    nested = torch.nested.nested_tensor([Q[0], Q[1, :3]], layout=layout)
    with pytest.raises(TypeError, match=r"q is a nested tensor.*varlen_attention"):
        oneflash.attention(nested, nested, nested)


def test_another_library_is_refused():
    with pytest.raises(ImportError, match="cannot load its library"):
        _abi.load(torch._C.__file__)


def test_cache_errors_use_the_callers_names():
    with pytest.raises(ValueError, match=r"^v_cache .*\(2, 6, 2, 8\)"):
        oneflash.cache_attention(Q, KV, KV[:, :6], 3)
    with pytest.raises(ValueError, match=r"^cache_seqlens .*\(3,?\)"):
        oneflash.cache_attention(Q, KV, KV, ints(1, 2, 3))
    with pytest.raises(ValueError, match=r"^v is given, so k must"):
        oneflash.cache_attention(Q, KV.clone(), KV.clone(), 3, v=KV)
    with pytest.raises(ValueError, match=r"^k_cache"):  # its rows all share one place in memory
        oneflash.cache_attention(Q, KV, KV.clone(), 0, k=KV, v=KV)
    with pytest.raises(RuntimeError, match=f"^cache_seqlens gives sequence 0 a length of {2**40};"):
        oneflash.cache_attention(Q, KV, KV, 2**40)


def test_one_cache_length_for_all_does_not_hide_what_else_is_wrong():
    with pytest.raises(TypeError, match=r"cache_seqlens is a builtins\.list, but must be a torch"):
        oneflash.cache_attention(Q, KV, KV, [3, 3])
    with pytest.raises(TypeError, match=r"cu_seqlens_q is a builtins\.list"):
        oneflash.cache_attention(Q[0], KV, KV, 3, cu_seqlens_q=[0, 2, 5])
    with pytest.raises(ValueError, match="q has 0 axes"):
        oneflash.cache_attention(blank(), KV, KV, 3)


@pytest.mark.parametrize("shape", [5, (1, 2, 3), (1, 1, -1, 1), (1, 1, 2**40, 1)])
def test_dropout_mask_names_a_wrong_shape(shape):
    with pytest.raises(ValueError, match=re.escape(f"shape is {shape}, but must be")):
        oneflash.dropout_mask(torch.tensor([1, 2]), shape, 0.1)


def test_a_forward_only_call_refuses_its_backward():
    q = Q.clone().requires_grad_()
    out = oneflash.attention(q, KV.to(FP8), KV.to(FP8))
    with pytest.raises(TypeError, match=r"k .*float8"):
        out.sum().backward()
    out = oneflash.attention(q, KV, KV, k_descale=torch.ones(1, 1))
    with pytest.raises(ValueError, match=r"k_descale is given, but only the forward"):
        out.sum().backward()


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
    with pytest.raises(ValueError, match=r"outs\[1\] is on device meta"):
        oneflash.merge([Q, Q.to("meta")], [lse, lse])


@pytest.mark.parametrize(
    "function,message",
    [
        (lambda: flash_attn_func(Q, KV, KV, softmax_scale=math.inf), "^softmax_scale is inf"),
        (lambda: flash_attn_func(Q, KV, KV, softmax_scale="scale"), "^softmax_scale is 'scale'"),
        (lambda: flash_attn_func(Q, KV, KV, window_size=(0.5, 0)), r"^window_size\[0\] is 0.5"),
        (lambda: oneflash.cache_attention(Q, None, KV, 3), "^k_cache is None"),
        (lambda: oneflash.cache_attention(Q, KV, KV.double(), 3), "^v_cache has dtype"),
    ],
)
def test_each_interface_has_its_own_names(function, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        function()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timer signals")
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_signal_handler_ends_a_long_cpu_call(direction):
    """As Ctrl-C does. Either pass would take many minutes."""
    x = blank(1, 2**15, 256, 8, dtype=torch.float32)
    lse, signals = blank(1, 256, 2**15, dtype=torch.float32), []

    def handle(*_):
        signals.append(time.monotonic())
        if len(signals) == 2:  # the first shows that a handler which returns ends nothing
            raise KeyboardInterrupt

    usual = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.3, 0.3)
    try:
        with pytest.raises(KeyboardInterrupt):
            if direction == "forward":
                oneflash.attention(x, x, x)
            else:
                _flash_attn_backward(
                    x, x, x, x, x, lse, None, None, None, 0, 1, False, -1, -1, 0, None, False
                )
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    assert time.monotonic() - signals[1] < 10
    assert oneflash.attention(Q, KV, KV).isfinite().all()

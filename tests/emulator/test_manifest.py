"""No kernel family escapes the emulator, and each tile of mma and simt is checked at least once."""

import functools
import re

import pytest
import torch
from checks import BF16, FP8, FP16, FP32, assert_within, check, check_cache, results_of
from emulation import activate, kernels, launched_by, needs_emulator

import oneflash

pytestmark = needs_emulator


def small(target, dim=64, **options):
    check(*target.qkv(1, 70, 90, 2, 1, dim, dtype=FP16), causal=True, **options)


def packed(target):
    check(*target.qkv(None, 90, 90, 1, 1, 59), target.offsets([70, 20]))


def with_options(target):
    mask, bias, sinks = torch.rand(70, 90) < 0.7, target.randn(1, 2, 1, 90), target.randn(2)
    small(target, mask=mask, bias=bias, sinks=sinks, dropout=0.2, deterministic=True)


def capped_bias(target):
    small(target, bias=target.randn(70, 90), softcap=9.0)


def shared_bias(target):
    check(*target.qkv(2, 70, 96, 1, 1, 64), bias=target.randn(1, 1, 70, 96))


def fused(target):
    check(*target.qkv(1, 260, 2050, 1, 1, 64))


def one_key_head(target):
    check(*target.qkv(1, 300, 100, 6, 1, 64))


def carrying_fp8(target):
    check(*target.qkv(1, 70, 2100, 1, 1, 256, dtype=FP8), backward=False)


def appending(target, queries=1):
    q, k, v = target.qkv(2, queries, 600, 4, 2, 64)
    _, new_k, new_v = target.qkv(2, 1, queries, 4, 2, 64)
    check_cache(q, k, v, target.ints([500, 3]), k=new_k, v=new_v)


def merging(target):
    outs, lses = target.randn(2, 1, 5, 3, 8, dtype=FP32), target.randn(2, 1, 3, 5, dtype=FP32)
    expected = (lses.softmax(0).mT[..., None] * outs).sum(0)
    assert_within("out", oneflash.merge(outs, lses)[0], expected, 1e-5)


# A new family needs a call here that reaches it.
CALLS = [
    ("sm90", 90, small),
    ("sm90", 90, shared_bias),
    ("sm90", 90, fused),
    ("sm90", 90, one_key_head),
    ("sm90", 90, carrying_fp8),
    ("mma", 80, packed),
    ("mma", 86, with_options),
    ("mma", 75, lambda target: small(target, 264)),
    ("simt", 70, capped_bias),
    ("", 90, appending),
    ("", 90, lambda target: appending(target, 40)),
    ("", 90, merging),
]


def test_every_family_runs(monkeypatch):
    def run_all():
        for backend, chip, call in CALLS:
            call(activate(backend, chip, monkeypatch))

    family_of = kernels()
    assert {family_of[name] for name in launched_by(run_all)} == set(family_of.values())


def call_for(name):
    """Shapes and options that should choose the kernel, from the fields that its name spells."""
    field = {key: int(value) for key, value in re.findall(r"_([a-z]+)(\d+)", name)}
    simt = name.startswith("simt")
    dim = field["s"] if simt else field.get("hd", 264)
    dtype = BF16 if "_bf16" in name else FP16 if "_f16" in name else FP32
    options = dict(causal=True, deterministic="dq" in field)
    if "o" in field:
        options["softcap"] = 20.0
    return dim - 8, field.get("vd", dim), dtype, options


@pytest.mark.parametrize(
    "name", [name for name in kernels() if re.match(r"(mma|simt)_.*(forward|backward|fused)", name)]
)
def test_tile(name, monkeypatch):
    dim, value_dim, dtype, options = call_for(name)
    for chip in (61,) if name.startswith("simt") else (86, 80, 90, 75):
        target = activate(name.split("_")[0], chip, monkeypatch)
        tiny = target.qkv(1, 65, 3, 1, 1, dim, value_dim, dtype)  # too many queries for decode
        dout = target.randn(1, 65, 1, value_dim, dtype=dtype)
        if name in launched_by(functools.partial(results_of, *tiny, dout=dout, **options)):
            inputs = target.qkv(1, 70, 133, 1, 1, dim, value_dim, dtype)
            check(*inputs, backward="forward" not in name, **options)
            return
    pytest.fail("no emulated chip chooses it")

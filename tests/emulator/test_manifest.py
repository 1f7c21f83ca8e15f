"""No kernel family escapes the emulator, and each tile of mma and simt is checked at least once."""

import functools
import re

import pytest
from checks import BF16, FP16, FP32, check, results_of
from emulation import activate, kernels, launched_by, needs_emulator
from test_families import CALLS

pytestmark = needs_emulator


def test_every_family_runs(monkeypatch):
    def run_all():
        for backend, chip, call in CALLS.values():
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
    if name.endswith("_options"):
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

"""Every row of the manifest runs, and gives right results."""

import itertools
import re

import pytest
from checks import BF16, FP8, FP16, FP32, check, check_cache
from emulation import activate, kernels, launched_by, needs_emulator
from inputs import key_lists, make_cache
from plans import candidate, candidates_of, launches, planning_only, plans_of, unchecked
from test_families import CALLS
from test_tangents import check_tangents

import oneflash

pytestmark = needs_emulator

ATTENTION = re.compile(r"(?!.*combine)(decode|\w+_(decode|forward|backward|fused|gather))")


def test_the_small_kernels_run(monkeypatch):
    def run_all():
        for backend, chip, call in CALLS.values():
            call(activate(backend, chip, monkeypatch))

    launched = launched_by(run_all)
    assert {name for name in kernels() if not ATTENTION.match(name)} <= set(launched)
    assert {kernels()[name] for name in launched} == set(kernels().values())


@pytest.mark.parametrize("chip", [75, 80, 86])
@pytest.mark.parametrize("dims", [(64,), (96,), (128,), (192, 128), (256,)])
def test_plain_tiles_give_each_scheduler_two_warps(monkeypatch, chip, dims):
    inputs = activate("mma", chip, monkeypatch).qkv(8, 1024, 1024, 16, 16, *dims, dtype=FP16)
    with planning_only():
        forward, backward = plans_of(lambda: unchecked(check, *inputs))
    (name,) = (each for each in forward.kernels if ATTENTION.match(each))
    field = {key: int(value) for key, value in re.findall(r"_([a-z]+)(\d+)", name)}
    if field["w"] < 8 and dims != (256,):  # whose tiles with more warps were slower
        qk, v = (-(-field[each] // 64) * 128 for each in ("hd", "vd"))
        shared = field["r"] * qk + field["c"] * (qk + v)
        assert 2 * shared <= {75: 64, 80: 162, 86: 98}[chip] * 1024
    if chip != 75 or dims[0] <= 128:
        assert launches(backward, "mma_fused") and launches(backward, "_w8")


def calls_for(name, target):
    """Checks that may take the kernel, from the fields that its name spells."""
    field = {key: int(value) for key, value in re.findall(r"_([a-z]+)(\d+)", name)}
    dim = field.get("hd", field["s"] if name.startswith("simt") else 264)
    value_dim = field.get("vd", dim)
    dtype = BF16 if "_bf16" in name else FP16 if "_f16" in name else FP8 if "e4m3" in name else FP32
    queries, keys = (260 if "sm90_fused" in name else 70), 133
    if "short_backward" in name:
        keys = field["r"] - 3
    options = dict(causal=True)
    if name.endswith("indices"):
        queries, options["indices"] = 2, key_lists(target, (1, 2, 70), keys)
    if name.endswith("fine"):
        blocks = target.ints([[2], [1]])
        options["mask"] = oneflash.BlockMask.from_blocks(blocks, queries, keys, block_size=64)
    if "sb" in field:
        options["bias"] = target.randn(queries, keys, dtype=dtype)
    elif "_options" in name or name.endswith("masks"):
        options["mask"] = target.randn(1, keys) > -1
        if name.startswith(("sm90_forward", "sm90_backward")) and name.endswith("options"):
            options["softcap"] = 4.0
    elif name.endswith("softcap"):
        options["softcap"] = 4.0
    elif name.endswith(("dense_bias", "key_bias")):
        options.update(bias=target.randn(queries if "dense" in name else 1, keys), learned=())
    elif "short" in name and "dense" not in name:
        options["seqused_k"] = target.ints([keys - 1])
    if "decode" in name or "gather" in name:
        cache, where = make_cache(target, [keys], keys, 1, 1, dim, dtype)
        q = target.randn(1, 2, 2, dim, dtype=BF16 if dtype == FP8 else dtype)
        if name.endswith("ragged"):
            q, where["cu_seqlens_q"] = q[0], target.offsets([2])
        if "mla" in name:
            cache = (*target.qkv(1, 2, keys, 1, 1, dim, 512, dtype)[1:], None)
            where = dict(qv=target.randn(1, 2, 2, 512, dtype=dtype))
        yield check_cache, (q, *cache), {**options, **where}
        return
    inputs = target.qkv(
        1, queries, keys, 1, 1, dim - 16 * (dtype == FP8) - 8 * (dtype != FP8), value_dim, dtype
    )
    if name.endswith("tangents"):
        yield check_tangents, inputs, options
        return
    for deterministic in (False, True):
        yield (
            check,
            inputs,
            dict(options, deterministic=deterministic, backward="forward" not in name),
        )


@pytest.mark.parametrize("name", list(filter(ATTENTION.match, kernels())))
def test_row(name, monkeypatch):
    backend = name.split("_")[0].replace("decode", "mma").replace("wgmma", "sm90")
    chips = {"simt": (61,), "sm90": (90,), "mma": (86, 80, 90, 75)}[backend]
    for chip in chips:
        target = activate(backend, chip, monkeypatch)
        for checker, arguments, options in calls_for(name, target):
            if checker is check_tangents:  # it has one plan
                if name in launched_by(lambda: checker(*arguments, **options)):  # noqa: B023
                    return
                continue
            try:
                plans = candidates_of(lambda: unchecked(checker, *arguments, **options))  # noqa: B023
            except oneflash.UnsupportedError:
                continue
            for number in itertools.compress(itertools.count(), (name in x.kernels for x in plans)):
                with candidate(number):
                    assert name in launched_by(lambda: checker(*arguments, **options))  # noqa: B023
                return
    pytest.fail("no emulated chip offers it")

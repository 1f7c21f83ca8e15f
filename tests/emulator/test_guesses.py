"""What the decode kernels read before their wait for earlier ones may be stale, to no effect."""

from ctypes import c_size_t, c_void_p

import pytest
import torch
from checks import assert_same_bits, cases
from emulation import activate, needs_emulator
from inputs import make_cache, new_keys
from plans import candidate
from targets import allocate_with

import oneflash
from oneflash import _abi

pytestmark = needs_emulator


@pytest.fixture(autouse=True)
def _on_the_decode_kernel():
    with candidate(0):
        yield


@pytest.fixture
def write_late():
    """Makes an earlier kernel seem to be still writing a tensor, over `stale` bytes."""
    function = _abi.library.oneflash_emulator_write_late
    function.argtypes = [c_void_p, c_void_p, c_size_t]
    kept = []

    def write(tensor, stale):
        kept.append((tensor, stale))
        function(tensor.data_ptr(), stale.data_ptr(), tensor.nbytes)

    yield write
    function(None, None, 0)


@cases("stale", [[699, 3, 450], [0, 0, 0], [9, 700, 700], [-5, 2**30, 450]])
@cases("step", ["read", "append", "capped"])
@cases("page", [None, 16])
def test_stale_lengths(stale, step, page, monkeypatch, write_late):
    target = activate("", 90, monkeypatch)
    cache, options = make_cache(target, [700, 3, 450], 701, page, kv_heads=1, dim=64, room=1)
    q = target.randn(3, 1, 4, 64)
    options.update(new_keys(target, 3, 1, 1, 64) if step == "append" else {})
    options.update(softcap=9.0 * (step == "capped"))
    copies = [x.clone() for x in cache]
    expected = oneflash.cache_attention(q, *copies, **options)
    write_late(cache[2], target.ints(stale))
    assert_same_bits("out", oneflash.cache_attention(q, *cache, **options), expected)
    torch.testing.assert_close(list(cache), copies, rtol=0, atol=0, equal_nan=True)


@cases("bound", [1, 4, 2**31])
@cases("lengths", [[700, 3, 450], [500, 9] * 4])
def test_a_stale_workspace(bound, lengths, monkeypatch, write_late):
    target = activate("", 90, monkeypatch)
    cache, _ = make_cache(target, lengths, 700, kv_heads=1, dim=64)
    q = target.randn(len(lengths), 1, 4, 64)
    expected = oneflash.cache_attention(q, *cache)

    def empty(like, shape, dtype, strides):
        array = torch.empty(shape, dtype=dtype)
        if dtype == torch.bool:
            write_late(array, torch.randint(1 - bound, bound, shape, dtype=torch.int32))
        return array

    allocate_with(empty, monkeypatch)
    assert_same_bits("out", oneflash.cache_attention(q, *cache), expected)

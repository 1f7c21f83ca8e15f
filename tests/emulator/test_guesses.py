"""What decode's combine reads before its wait for the splits may be stale, to no effect."""

from ctypes import c_size_t, c_void_p

import pytest
import torch
from checks import assert_same_bits, cases
from emulation import activate, needs_emulator
from inputs import make_cache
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


@cases("bound", [1, 4, 2**31])
@cases("lengths", [[700, 3, 450], [500, 9] * 4])
@cases("packed", [False, True])
def test_a_stale_workspace(packed, bound, lengths, monkeypatch, write_late):
    target = activate("", 90, monkeypatch)
    cache, _ = make_cache(target, lengths, 700, kv_heads=1, dim=64)
    q, options = target.randn(len(lengths), 1, 4, 64), {}
    if packed:
        counts = [9] + [1] * (len(lengths) - 1)
        q, options = target.randn(sum(counts), 4, 64), dict(cu_seqlens_q=target.offsets(counts))
    expected = oneflash.cache_attention(q, *cache, **options)

    def empty(like, shape, dtype, strides):
        array = torch.empty(shape, dtype=dtype)
        if dtype == torch.bool:
            write_late(array, torch.randint(1 - bound, bound, shape, dtype=torch.int32))
        return array

    allocate_with(empty, monkeypatch)
    assert_same_bits("out", oneflash.cache_attention(q, *cache, **options), expected)

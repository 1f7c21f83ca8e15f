"""NumPy and CuPy arrays."""

import numpy
import pytest
import reference
import torch
from checks import assert_output, cases
from programs import run_python

import oneflash

ml_dtypes = pytest.importorskip("ml_dtypes")


def randn(*shape, dtype="float32"):
    return torch.randn(shape).numpy().astype(dtype)


def as_torch(array):
    return torch.from_numpy(array.astype("float32")).to(getattr(torch, array.dtype.name))


@cases("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_numpy(dtype):
    inputs = [randn(2, rows, 2, 32, dtype=dtype) for rows in (50, 70, 70)]
    out, lse = oneflash.attention(*inputs, causal=True, return_lse=True)
    assert isinstance(out, numpy.ndarray)
    assert out.dtype.name == ("bfloat16" if "float8" in dtype else dtype)
    exact = reference.attention(*map(as_torch, inputs), causal=True)
    assert_output(as_torch(out), as_torch(lse), exact, fp8="float8" in dtype)


def unaligned(array):
    records = numpy.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


FORMS = {
    "reversed": lambda array: array[::-1, ::-1, :, ::-1].copy()[::-1, ::-1, :, ::-1],
    "fortran": numpy.asfortranarray,
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "unaligned": unaligned,
    "read-only": lambda array: numpy.broadcast_to(array, array.shape),
}


@pytest.mark.parametrize("form", FORMS)
def test_numpy_in_any_form(form):
    inputs = [randn(2, 40, 2, 24) for _ in "qkv"]
    found = oneflash.attention(*map(FORMS[form], inputs))
    assert numpy.array_equal(found, oneflash.attention(*inputs))


@pytest.mark.parametrize("form", ["byte-swapped", "unaligned", "read-only"])
def test_a_cache_that_cannot_be_written_in_place_is_refused(form):
    new, cache = randn(1, 1, 2, 8), randn(1, 9, 2, 8)
    with pytest.raises(ValueError, match="k_cache is updated in place"):
        oneflash.cache_attention(new, FORMS[form](cache), cache, 3, k=new, v=new)


def every_function(xp, q, k, v):
    """Calls that should all give the last query's causal attention."""
    new = dict(k=k[:, -1:], v=v[:, -1:])
    caches = [xp.concatenate([x[:, :-1], 0 * x], 1) for x in (k, v)]
    yield oneflash.cache_attention(q[:, -1:], *caches, k.shape[1] - 1, **new)
    offsets = xp.asarray([0, k.shape[1]])
    yield oneflash.varlen_attention(q[0], k[0], v[0], offsets, causal=True)[None, -1:]
    halves = (slice(0, 90), slice(90, None))
    parts = [oneflash.attention(q[:, -1:], k[:, s], v[:, s], return_lse=True) for s in halves]
    yield oneflash.merge(*zip(*parts))[0]
    mask = oneflash.BlockMask.from_function(lambda b, h, i, j: j <= i, 200, 200, like=q)
    yield oneflash.attention(q, k, v, mask=mask)[:, -1:]


def test_numpy_through_every_function():
    inputs = [randn(1, 200, 2, 64) for _ in "qkv"]
    exact = reference.attention(as_torch(inputs[0][:, -1:]), *map(as_torch, inputs[1:]))
    for out in every_function(numpy, *inputs):
        assert_output(as_torch(out), None, exact)


def test_numpy_dropout_follows_numpys_generator():
    inputs = [randn(1, 40, 2, 24) for _ in "qkv"]
    numpy.random.seed(3)
    first, second = (oneflash.attention(*inputs, dropout=0.5) for _ in range(2))
    numpy.random.seed(3)
    assert numpy.array_equal(oneflash.attention(*inputs, dropout=0.5), first)
    assert not numpy.array_equal(first, second)


def test_the_widest_span_and_one_element_more():
    """Only the first key is in use, so the far one is never touched."""
    x, used = randn(1, 1, 1, 8), numpy.array([1])

    def attend(span):
        k = numpy.lib.stride_tricks.as_strided(x, (1, 2, 1, 8), (0, 4 * (span - 8), 0, 4))
        return oneflash.attention(x, k, k, seqused_k=used)

    assert numpy.array_equal(attend(2**40), x)
    with pytest.raises(ValueError, match=r"^k .*span"):
        attend(2**40 + 1)


@cases("dtype", ["float64", "int8", "bool"])
def test_other_types_are_refused(dtype):
    run_python(f"""
        import numpy, oneflash, pytest  # and not ml_dtypes, which teaches NumPy bfloat16
        with pytest.raises(TypeError, match="q has dtype {dtype}; .* float32"):
            oneflash.attention(*numpy.zeros((3, 1, 4, 1, 8), "{dtype}"))
    """)


def test_a_byte_swapped_rng_state_gives_the_same_mask():
    state = numpy.array([1, 2], "int64")
    forms = state, FORMS["byte-swapped"](state)
    assert numpy.array_equal(*(oneflash.dropout_mask(each, (1, 1, 9, 9), 0.5) for each in forms))


def test_a_window_may_be_an_array():
    inputs = [randn(1, 40, 2, 24) for _ in "qkv"]
    found = oneflash.attention(*inputs, window=numpy.array([7, 2]))
    assert numpy.array_equal(found, oneflash.attention(*inputs, window=(7, 2)))


@pytest.mark.cuda
@pytest.mark.per_device
@pytest.mark.timeout(120)  # CuPy compiles its own kernels on first use
def test_cupy_on_its_current_stream(target):
    cupy = pytest.importorskip("cupy")
    inputs = [randn(1, 200, 2, 64, dtype="float16") for _ in "qkv"]
    exact = reference.attention(as_torch(inputs[0][:, -1:]), *map(as_torch, inputs[1:]))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        q, k, v = map(cupy.asarray, inputs)
        late = cupy.zeros_like(v)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(100_000_000)
        late[...] = v
        for out in (oneflash.attention(q[:, -1:], k, late), *every_function(cupy, q, k, v)):
            assert isinstance(out, cupy.ndarray)
            assert_output(as_torch(out.get()), None, exact)
    with pytest.raises(TypeError, match=r"k is a numpy\.ndarray, but must be a CuPy array"):
        oneflash.attention(q, inputs[1], v)

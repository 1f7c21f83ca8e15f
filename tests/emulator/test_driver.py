"""The emulated driver refuses what the real one does, and the host code reports its errors."""

import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import pytest
import torch
from checks import FP16, check
from drivers import Driver, DriverError
from emulation import BUILD, activate, needs_emulator
from plans import launches, planning_only, plans_of
from programs import run_python

import oneflash
from oneflash import _abi
from oneflash._torch.arrays import TORCH

pytestmark = needs_emulator

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, LAUNCH_FAILED = 1, 2, 201, 719
SOUND_MAP = dict(extents=(64, 8, 1, 1, 1), strides=(128,) * 4, box=(64, 8, 1, 1, 1), swizzle=3)


@pytest.fixture
def driver():
    return Driver(_abi.LIBRARY_PATH, bytes(BUILD / "modules/probes.so"), "cpu", 90)


def unload_all_kernels():
    for ordinal in range(len(_abi.describe(True)["cuda"]["devices"])):
        assert _abi.library.cuDevicePrimaryCtxReset_v2(ordinal) == 0


def refusal(action):
    with pytest.raises(DriverError) as caught:
        action()
    return caught.value.code


@pytest.mark.parametrize(
    "change",
    [
        dict(offset=8),
        dict(extents=(64, 0, 1, 1, 1)),
        dict(extents=(64, 2**32 + 1, 1, 1, 1)),
        dict(strides=(136, 128, 128, 128)),
        dict(strides=(2**40, 128, 128, 128)),
        dict(box=(64, 257, 1, 1, 1)),
        dict(box=(4, 8, 1, 1, 1)),
        dict(swizzle=2),
    ],
    ids=str,
)
def test_refuses_a_bad_tensor_map(driver, change):
    driver.tensor_map(**SOUND_MAP)
    assert refusal(lambda: driver.tensor_map(**{**SOUND_MAP, **change})) == INVALID_VALUE


@pytest.mark.parametrize(
    "change", [dict(threads=96), dict(blocks=0), dict(shared=48 * 1024 + 1)], ids=str
)
def test_refuses_a_bad_launch(driver, change):
    launch = dict(name="lanes", threads=64, data=torch.ones(64, dtype=torch.int32))
    driver.run(**launch)
    assert refusal(lambda: driver.run(**{**launch, **change})) == INVALID_VALUE


def test_each_chip_has_its_own_shared_memory(driver):
    for ordinal, kilobytes in enumerate([227, 48, 96, 64, 163, 99, 99]):
        driver.bind(ordinal)
        driver.call("cuModuleLoadData", byref(driver.module), bytes(BUILD / "modules/probes.so"))
        arguments = ("cuFuncSetAttribute", driver.function("lanes"), 8)
        driver.call(*arguments, kilobytes * 1024)
        with pytest.raises(DriverError, match="shared memory"):
            driver.call(*arguments, kilobytes * 1024 + 1)


def test_a_chip_lacks_newer_instructions(driver):
    driver.bind(3)
    driver.call("cuModuleLoadData", byref(driver.module), bytes(BUILD / "modules/probes.so"))
    with pytest.raises(DriverError, match="sm_75 has no mma"):
        driver.run("mma_bfloat16", 32, torch.zeros(320))


def test_a_new_thread_has_no_context_until_the_library_binds_one(driver, monkeypatch):
    inputs = activate("", 80, monkeypatch).qkv(1, 20, 20, 1, 1, 32)

    def in_new_thread():
        check(*inputs)
        context = c_void_p(1)
        driver.call("cuCtxGetCurrent", byref(context))
        assert context.value is None
        return refusal(lambda: driver.call("cuStreamSynchronize", None))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(in_new_thread).result() == INVALID_CONTEXT


def test_work_goes_into_the_context_of_its_stream(driver, monkeypatch, request):
    inputs = activate("", 90, monkeypatch).qkv(1, 20, 20, 1, 1, 32)
    request.addfinalizer(lambda: driver.bind(0))

    def context(function):
        found = c_void_p()
        getattr(_abi.library, function)(byref(found))
        return found.value

    def context_of_a_call(stream):
        monkeypatch.setattr(TORCH, "device", lambda array: (_abi.CUDA, 0, stream))
        before = context("cuCtxGetCurrent")
        check(*inputs, backward=False)
        assert context("cuCtxGetCurrent") == before
        return context("oneflash_emulator_last_context")

    primary, other = context("cuCtxGetCurrent"), c_void_p()
    driver.call("cuCtxCreate_v2", byref(other), 0, 0)
    assert context_of_a_call(0) == other.value
    assert context_of_a_call(primary) == primary  # here a stream's handle is its context's
    driver.call("cuCtxCreate_v2", byref(other), 0, 1)  # on another device
    assert context_of_a_call(0) == primary


def test_eager_loading_leaves_nothing_to_load_later(monkeypatch):
    target = activate("", 61, monkeypatch)
    monkeypatch.setenv("CUDA_MODULE_LOADING", "EAGER")
    unload_all_kernels()
    check(*target.qkv(1, 4, 4, 1, 1, 8), backward=False)
    _abi.library.oneflash_emulator_inject(b"cuModuleLoadData", INVALID_VALUE)
    check(*target.qkv(1, 4, 4, 1, 1, 128))
    assert _abi.library.cuModuleLoadData(None, None) == INVALID_VALUE  # it was still due


@pytest.mark.parametrize(
    ("function", "code", "exception"),
    [
        ("cuLaunchKernelEx", LAUNCH_FAILED, RuntimeError),
        ("cuLaunchKernelEx", OUT_OF_MEMORY, MemoryError),
        ("cuTensorMapEncodeTiled", INVALID_VALUE, RuntimeError),
        ("cuCtxGetCurrent", INVALID_CONTEXT, RuntimeError),
    ],
)
def test_a_driver_error_is_reported_and_the_next_call_works(function, code, exception, monkeypatch):
    inputs = activate("sm90", 90, monkeypatch).qkv(1, 70, 70, 1, 1, 64)
    oneflash.attention(*[x.clone() for x in inputs])  # so that its maps are of other addresses
    _abi.library.oneflash_emulator_inject(function.encode(), code)
    with pytest.raises(exception, match=rf"error {code} \(CUDA_ERROR_\w+: injected\) while "):
        oneflash.attention(*inputs)
    check(*inputs, backward=False)


def test_a_tensor_map_is_encoded_only_when_its_tensor_moves(monkeypatch):
    q, k, v = activate("sm90", 90, monkeypatch).qkv(1, 70, 70, 1, 1, 64)
    out, other = torch.empty_like(q), -v
    expected = oneflash.attention(q, k, v, out=out).clone()
    _abi.library.oneflash_emulator_inject(b"cuTensorMapEncodeTiled", INVALID_VALUE)
    assert torch.equal(oneflash.attention(q, k, v, out=out), expected)
    with pytest.raises(RuntimeError, match="injected"):
        oneflash.attention(q, k, other, out=out)
    assert torch.equal(oneflash.attention(q, k, v, out=out), expected)
    assert torch.equal(oneflash.attention(q, k, other, out=out), -expected)


def test_kernels_are_loaded_again_after_a_reset(monkeypatch):
    inputs = activate("sm90", 90, monkeypatch).qkv(1, 70, 70, 1, 1, 64)
    for _ in range(2):
        check(*inputs, backward=False)
        unload_all_kernels()


@pytest.mark.parametrize(
    ("chip", "forced_ptx", "expected"), [(90, 0, 1), (120, 0, 1), (120, 1, 0), (80, 0, 0)]
)
def test_only_code_that_can_wait_starts_early(chip, forced_ptx, expected, monkeypatch, request):
    inputs = activate("", chip, monkeypatch).qkv(1, 1, 300, 4, 1, 64)  # for the decode kernel
    monkeypatch.setenv("CUDA_FORCE_PTX_JIT", str(forced_ptx))
    unload_all_kernels()
    request.addfinalizer(unload_all_kernels)
    before = _abi.library.oneflash_emulator_pdl_launches()
    check(*inputs, backward=False)
    assert _abi.library.oneflash_emulator_pdl_launches() - before == expected


def test_a_call_from_an_exit_handler():
    """A handler registered before the first call runs after that call's statics are destroyed."""
    script = """
        import ctypes, numpy
        from oneflash import _abi, _arrays, _calls, _options

        kind = _arrays.NumpyArrays(numpy)
        kind.device = lambda array: (_abi.CUDA, 4, 0)
        q, out = numpy.ones((2, 1, 1, 1, 64), "float16")
        arrays = dict(q=q, k=q, v=q, out=out)
        call = _calls.pack(kind, _options.make_options(), arrays)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((arrays, call)))  # outlive the interpreter

        libc, library = ctypes.CDLL(None), _abi.library
        library.oneflash_last_error.restype = ctypes.c_void_p
        libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(library.oneflash_last_error()), None)
        libc["__cxa_atexit"](library.oneflash_forward, call, None)
        assert library.oneflash_forward(call) == 0
    """
    assert run_python(script, env={**os.environ, "MALLOC_PERTURB_": "165"}) == "\n"


def test_too_old_a_gpu_is_named(monkeypatch):
    inputs = activate("", 52, monkeypatch).qkv(1, 4, 4, 1, 1, 8)
    with pytest.raises(oneflash.UnsupportedError, match=r"sm_52 \(driver for CUDA 12.9\).*sm_60"):
        oneflash.attention(*inputs)


@pytest.mark.parametrize(
    ("chip", "expected"),
    [(61, "simt simt simt"), (70, "simt simt simt"), (75, "mma simt simt"), (80, "mma mma mma"),
     (86, "mma mma mma"), (90, "sm90 sm90 mma"), (120, "mma mma mma")],
)  # fmt: skip
def test_the_back_end_for_each_chip_and_type(chip, expected, monkeypatch):
    target = activate("", chip, monkeypatch)
    for dtype, backend in zip((FP16, torch.bfloat16, torch.float32), expected.split()):
        inputs = target.qkv(1, 260, 520, 1, 1, 64, dtype=dtype)
        with planning_only():
            (plan,) = plans_of(lambda inputs=inputs: oneflash.attention(*inputs))
        assert plan.backend == backend
        assert launches(plan, f"{backend}_forward")


def first_device(**settings):
    """What the library says of device 0, or else of the driver, in a new process."""
    script = (
        "from oneflash import _abi; found = _abi.describe(True)['cuda'];"
        "print(found['error'] or found['devices'][0])"
    )
    return run_python(script, env={**os.environ, **settings})


@pytest.mark.parametrize("chip", [61, 70, 75])
@pytest.mark.parametrize("dtype", [FP16, torch.bfloat16, torch.float32])
def test_older_chips_split_a_tokens_keys_and_tile_an_encoder(chip, dtype, monkeypatch):
    target = activate("", chip, monkeypatch)
    backend = "mma" if (chip, dtype) == (75, FP16) else "simt"
    token = target.qkv(1, 1, 4096, 4, 1, 128, dtype=dtype)
    encoder = target.qkv(8, 128, 128, 3, 3, 64, dtype=dtype)
    with planning_only():
        decode, tiled = plans_of(lambda: [oneflash.attention(*x) for x in (token, encoder)])
    assert decode.backend == backend
    assert launches(decode, "decode_combine")
    assert launches(tiled, f"{backend}_forward")


@pytest.mark.parametrize(
    ("model", "backend"), [("NVIDIA GeForce GTX 1660 Ti", "simt"), ("Tesla T4", "mma")]
)
def test_turing_without_tensor_cores_takes_simt(model, backend):
    script = """
        import torch, oneflash
        from oneflash import _abi
        from oneflash._torch.arrays import TORCH
        TORCH.device = lambda array: (_abi.CUDA, 3, 0)
        x = torch.ones(1, 70, 1, 64, dtype=torch.half)
        with oneflash.record_plans() as plans:
            oneflash.attention(x, x, x), oneflash.attention(x[:, :1], x, x)
        print(_abi.describe(True)["cuda"]["devices"][3]["backend"], *(x.backend for x in plans))
    """
    found = run_python(script, env={**os.environ, "ONEFLASH_EMULATOR_MODEL": model})
    assert found.split() == [backend] * 3


def test_too_old_a_driver_is_named():
    report = first_device(ONEFLASH_EMULATOR_DRIVER_VERSION="11080")
    assert "CUDA 11.8" in report
    assert "driver 525" in report


def test_posing_as_an_older_chip():
    report = first_device(ONEFLASH_POSE_AS="86")
    assert "'architecture': 'sm_86'" in report
    assert "'backend': 'mma'" in report
    assert "ONEFLASH_POSE_AS is '9'" in first_device(ONEFLASH_POSE_AS="9")

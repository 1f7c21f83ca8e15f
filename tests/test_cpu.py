"""What is particular to the CPU back end: instruction sets, threads, forks and memory."""

import concurrent.futures
import os
import platform
import subprocess
import sys
import textwrap

import pytest
import torch
from checks import BF16, FP16, FP32, assert_same_bits, cases, check, results_of

import oneflash
from oneflash import _abi

LINUX_ONLY = pytest.mark.skipif(sys.platform != "linux", reason="uses fork or /proc")


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.delenv("ONEFLASH_BACKEND", raising=False)


@pytest.fixture
def use_threads(monkeypatch):
    before = torch.get_num_threads()

    def use(count):
        monkeypatch.setenv("ONEFLASH_NUM_THREADS", str(count))
        torch.set_num_threads(count)

    yield use
    torch.set_num_threads(before)


def inputs(batch, queries, keys, heads, kv_heads, dim, dtype=FP32):
    shapes = [(queries, heads), (keys, kv_heads), (keys, kv_heads)]
    return [torch.randn(batch, *shape, dim).to(dtype) for shape in shapes]


def run_script(script, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@cases("instruction_set", _abi.describe(False)["cpu"]["instruction_sets"])
@cases("dtype", [FP32, FP16, BF16])
def test_each_instruction_set(monkeypatch, instruction_set, dtype):
    monkeypatch.setenv("ONEFLASH_CPU_ISA", instruction_set)
    assert _abi.describe(False)["cpu"]["instruction_set"] == instruction_set
    check(*inputs(1, 301, 333, 2, 1, 72, dtype), causal=True)
    check(*inputs(1, 1, 1500, 8, 2, 128, dtype))


@cases("instruction_set", _abi.describe(False)["cpu"]["instruction_sets"])
@cases("dtype", [FP32, BF16])
@cases("jump", [6, 12, 88, 180, 2000])
def test_a_late_key_far_above_the_rest(monkeypatch, instruction_set, dtype, jump):
    monkeypatch.setenv("ONEFLASH_CPU_ISA", instruction_set)
    q, k, v = inputs(1, 300, 640, 1, 1, 64, dtype)
    q[..., 0], k[..., 0] = 0, 0
    q[0, 37::64, 0, 0], k[0, 300, 0, 0] = 8, jump
    check(q, k, v, backward=False)


@cases(
    "shape,options",
    [
        ((1, 2100, 2100, 1, 1, 32), dict(causal=True)),
        ((1, 1500, 2300, 2, 1, 32), dict(window=(200, 70))),
        ((1, 2300, 700, 1, 1, 32), dict(causal=True, chunk=300)),
        ((3, 700, 700, 4, 2, 64), dict()),
        ((1, 1, 20000, 8, 1, 64), dict()),
        ((1, 20, 9000, 8, 1, 64), dict(causal=True)),
    ],
)
def test_no_bit_depends_on_the_threads(use_threads, shape, options):
    q, k, v = inputs(*shape)
    dout = torch.randn_like(q)
    use_threads(1)
    alone = check(q, k, v, dout=dout, deterministic=True, **options)
    for count in (2, 7):
        use_threads(count)
        for name, x in results_of(q, k, v, dout=dout, deterministic=True, **options).items():
            assert_same_bits(name, x, alone[name])


@cases("bias_shape", [(1, 2, 300, 300), (3, 1, 1, 300), (3, 2, 300, 1)])
def test_threads_add_to_one_bias_gradient(use_threads, bias_shape):
    q, k, v = inputs(3, 300, 300, 2, 2, 32)
    options = dict(bias=torch.randn(bias_shape), dout=torch.randn_like(q), sinks=torch.randn(2))
    use_threads(5)
    check(q, k, v, **options)
    together = check(q, k, v, deterministic=True, **options)
    use_threads(1)
    for name, x in check(q, k, v, deterministic=True, **options).items():
        assert_same_bits(name, x, together[name])


def test_ragged_sequences_on_more_threads_than_processors(use_threads):
    offsets = torch.tensor([0, 3, 3, 1500, 1540, 1900], dtype=torch.int32)
    q, k, v = (x[0] for x in inputs(1, 1900, 1900, 2, 1, 32, BF16))
    use_threads(min(4 * os.cpu_count(), 64))
    check(q, k, v, offsets, causal=True)


def test_concurrent_callers():
    calls = [inputs(1, 200 + 50 * index, 500, 2, 1, 32) for index in range(6)]

    def run(case):
        return results_of(*case, dout=case[0], deterministic=True)

    expected = [run(case) for case in calls]
    with concurrent.futures.ThreadPoolExecutor(6) as callers:
        for found, wanted in zip(callers.map(run, calls * 3), expected * 3):
            for name, x in found.items():
                assert_same_bits(name, x, wanted[name])


def test_keys_outside_the_window_are_not_read():
    q, k, v = inputs(1, 20, 400, 2, 1, 32)
    clean = results_of(q, k, v, dout=q, window=(100, 0))
    k[:, :280] = v[:, :280] = torch.nan
    for name, x in results_of(q, k, v, dout=q, window=(100, 0)).items():
        assert_same_bits(name, x, clean[name])
    last = oneflash.attention(q[:, -1:], k, v, window=(119, 0))
    assert last.isfinite().all()


@LINUX_ONLY
@pytest.mark.parametrize(
    "before",
    [
        "import oneflash; oneflash.attention(x, x, x)",
        "import torch, oneflash; oneflash.attention(x, x, x)",
        "import torch; torch.ones(1 << 22).exp()",
    ],
    ids=["own threads", "torch's threads", "imported after the fork"],
)
def test_the_child_of_a_fork_has_threads(before):
    printed = run_script(
        f"""
        import os, signal, numpy
        x = numpy.ones((1, 512, 4, 32), "float32")
        {before}
        if os.fork() == 0:
            signal.alarm(60)
            import oneflash
            out = oneflash.attention(x, x, x)
            print(out.min(), len(os.listdir("/proc/self/task")) > 1, flush=True)
            os._exit(0)
        os.wait()
        """,
        ONEFLASH_NUM_THREADS="2",
        OMP_NUM_THREADS="2",
    )
    assert printed == ["1.0", "True"]


@LINUX_ONLY
@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="torch has no OpenMP")
def test_works_on_torchs_threads_and_starts_none():
    before, after = run_script(
        """
        import os, torch, oneflash
        torch.set_num_threads(3)
        x = torch.ones(1, 1024, 4, 32).exp()
        for _ in range(2):
            print(len(os.listdir("/proc/self/task")))
            oneflash.attention(x, x, x)
        """,
        ONEFLASH_NUM_THREADS="3",
    )
    assert before == after


@LINUX_ONLY
def test_follows_the_affinity():
    script = """
        import os
        from oneflash import _abi
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        print(_abi.describe(False)["cpu"]["threads"])
        """
    assert run_script(script, ONEFLASH_NUM_THREADS="") == ["1"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="measures through glibc")
def test_memory_is_linear_in_the_length():
    def peak_of_both_passes(length):
        script = f"""
            import ctypes, pathlib, re, torch, oneflash
            def kilobytes(name):
                status = pathlib.Path("/proc/self/status").read_text()
                return int(re.search(name + r":\\s*(\\d+)", status)[1])
            def both_passes(length):
                x = torch.randn(1, length, 1, 64, requires_grad=True)
                oneflash.attention(x, x, x, causal=True).sum().backward()
            both_passes(8)
            ctypes.CDLL(None).malloc_trim(0)  # or freed memory that is used again goes uncounted
            before = kilobytes("VmRSS")
            both_passes({length})
            print(kilobytes("VmHWM") - before)
            """
        # A fixed threshold makes glibc give large blocks back as soon as they are freed.
        return int(run_script(script, ONEFLASH_NUM_THREADS="2", MALLOC_MMAP_THRESHOLD_="65536")[0])

    assert 0 < peak_of_both_passes(20000) <= 10 * peak_of_both_passes(2000)

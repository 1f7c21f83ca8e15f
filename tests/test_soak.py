"""Many mixed calls from 8 threads. ONEFLASH_TEST_SOAK_CALLS says how many."""

import contextlib
import gc
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import EPS, FP16, FP32, cases, results_of
from inputs import make_cache

import oneflash

CALLS = int(os.environ.get("ONEFLASH_TEST_SOAK_CALLS", "400"))
THREADS = 8
HOG = """
import torch
x = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
print("busy", flush=True)
while True:
    [x @ x for _ in range(8)]
    torch.cuda.synchronize()
"""

pytestmark = [
    pytest.mark.per_device,
    pytest.mark.unguarded,
    pytest.mark.large,
    pytest.mark.timeout(120 + CALLS / 1000),
]


def workloads(target):
    """Functions that must give the same bits every time, and the library calls in each."""

    def training(inputs, *offsets, **options):
        options.update(dout=torch.randn_like(inputs[0]), deterministic=True)
        return lambda: list(results_of(*inputs, *offsets, **options).values())[::2], 2

    def fused_training(inputs):
        """Its thread blocks wait for each other, and add to dq in any order."""
        dout = torch.randn_like(inputs[0])
        dq = results_of(*inputs, dout=dout, deterministic=True)["dq"]
        bound = 2 * EPS[dq.dtype] * dq.abs().max()

        def call():
            found = results_of(*inputs, dout=dout)
            return [found["dk"], (found["dq"] - dq).abs() <= bound]

        assert call()[1].all()
        return call, 2

    def decoding(lengths, page):
        cache, where = make_cache(target, lengths, max(lengths), page)
        q = target.randn(len(lengths), 1, 8, 128)
        return lambda: [oneflash.cache_attention(q, *cache, **where)], 1

    def inference(inputs, **options):
        return lambda: [oneflash.attention(*inputs, **options)], 1

    rows = 1500 if target.device == "cuda" else 150
    state = target.ints([1, 2], torch.int64)
    return [
        training(target.qkv(2, rows, rows, 8, 2, 128), causal=True),
        training(target.qkv(1, 200, 333, 4, 4, 64, dtype=FP16), dropout=0.1, rng_state=state),
        training(
            target.qkv(None, 400, 400, 4, 2, 256), target.offsets([130, 0, 270]), window=(99, 0)
        ),
        training(target.qkv(1, 100, 100, 2, 2, 59, dtype=FP32)),
        fused_training(target.qkv(3, rows, rows, 4, 4, 64)),
        decoding([3000, 0, 40], None),
        decoding([700, 17], 16),
        inference(target.qkv(3, rows, rows, 4, 4, 64)),
        inference(target.qkv(1, 90, 300, 2, 1, 192, 128), softcap=5.0),
    ]


@contextlib.contextmanager
def another_process_on_the_gpu():
    with subprocess.Popen([sys.executable, "-c", HOG], stdout=subprocess.PIPE, text=True) as hog:
        try:
            assert hog.stdout.readline() == "busy\n"
            yield
            assert hog.poll() is None
        finally:
            hog.kill()


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@cases("shared", [False, pytest.param(True, marks=pytest.mark.cuda)])
def test_soak(target, shared):
    on_gpu, mixed = target.device == "cuda", workloads(target)
    expected = [function() for function, _ in mixed]
    streams = [torch.cuda.Stream() if on_gpu else None for _ in range(THREADS)]
    target.synchronize()

    def work(thread, calls):
        choose = random.Random(thread).randrange
        with torch.cuda.stream(streams[thread]):
            differences = torch.zeros((), dtype=torch.bool, device=target.device)
            while calls > 0:
                index = choose(len(mixed))
                function, count = mixed[index]
                for found, first in zip(function(), expected[index]):
                    differences |= (found != first).any()
                calls -= count
            return bool(differences)

    def memory_after(calls):
        assert not any(pool.map(work, range(THREADS), [calls / THREADS] * THREADS))
        mixed[0][0]()  # autograd's thread holds on to whichever call was its last
        gc.collect()
        return resident_bytes(), torch.cuda.memory_allocated() if on_gpu else 0

    company = another_process_on_the_gpu() if shared else contextlib.nullcontext()
    with ThreadPoolExecutor(THREADS) as pool, company:
        host_before, device_before = memory_after(max(CALLS / 10, 200))
        host_after, device_after = memory_after(CALLS)
    print(f"{CALLS} calls; the host's memory grew by {(host_after - host_before) / 1e6:.1f} MB")
    assert device_after <= device_before
    assert host_after - host_before < 64e6  # the threads' allocators keep freed tensors for a while

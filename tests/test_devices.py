"""Streams, threads, CUDA graphs and processes."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import torch
from checks import assert_output, assert_same_bits, check, results_of
from programs import run_python

import oneflash


def test_numpy_users_never_import_torch():
    run_python("""
        import sys, numpy, oneflash
        x = numpy.ones((1, 4, 1, 8), "float32")
        assert (oneflash.attention(x, x, x) == 1).all()
        assert "torch" not in sys.modules
    """)


def test_import_and_cpu_calls_leave_cuda_alone():
    run_python("""
        import torch, oneflash
        oneflash.activate("fa2", "fa3")
        import flash_attn, flash_attn_interface
        flash_attn.flash_attn_func(*torch.ones(3, 1, 4, 1, 8))
        assert not torch.cuda.is_initialized()
    """)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_import_does_not_open_the_driver():
    run_python("""
        import oneflash
        assert "libcuda" not in open("/proc/self/maps").read()
    """)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_call():
    run_python("""
        import os, signal, numpy, oneflash
        x = numpy.ones((4, 600, 4, 64), "float32")
        oneflash.attention(x, x, x)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(int(abs(oneflash.attention(x, x, x) - 1).max() > 1e-5))
        assert os.wait()[1] == 0
    """)


@pytest.mark.large
def test_eight_threads_at_once(target):
    problems = [target.qkv(2, 100 + 40 * index, 300, 4, 2, 64) for index in range(8)]

    def solve(inputs):
        return results_of(
            *inputs, dout=inputs[0], causal=True, deterministic=target.device == "cpu"
        )

    def solve_on_own_stream(inputs):
        with torch.cuda.stream(torch.cuda.Stream() if target.device == "cuda" else None):
            results = [solve(inputs) for _ in range(5)]
            target.synchronize()
            return results

    expected = [solve(inputs) for inputs in problems]
    target.synchronize()
    with ThreadPoolExecutor(8) as pool:
        for repeats, alone in zip(pool.map(solve_on_own_stream, problems), expected):
            for found in repeats:
                assert_same_bits("out", found["out"], alone["out"])
                torch.testing.assert_close(found, alone, atol=1e-3, rtol=2**-7)


@pytest.mark.cuda
@pytest.mark.unguarded
def test_a_thread_whose_first_cuda_work_is_ours(target):
    inputs = target.qkv(1, 200, 200, 2, 2, 64)
    oneflash.attention(*inputs)  # leaves torch a cached block, so that it needs no driver call
    with ThreadPoolExecutor(1) as pool:
        out = pool.submit(oneflash.attention, *inputs).result()
    assert_output(out, None, reference.attention(*inputs))


@pytest.mark.cuda
def test_a_side_stream_with_inputs_still_being_computed(target):
    q, k, v = target.qkv(1, 200, 200, 2, 2, 64)
    dout, late = torch.randn_like(q), torch.full_like(v, torch.nan)
    expected = check(q, k, v, dout=dout)
    target.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        found = results_of(q, k, late.copy_(v), dout=dout)
    target.synchronize()
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=2**-7)


@pytest.mark.cuda
@pytest.mark.per_device
@pytest.mark.skipif(not hasattr(torch.cuda, "GreenContext"), reason="needs torch 2.10")
def test_a_green_context_with_inputs_still_being_computed(target):
    run_python("""
        import torch, oneflash
        q, k, v = torch.randn(3, 2, 2000, 8, 128, device="cuda", dtype=torch.bfloat16)
        late = torch.full_like(v, torch.nan)
        q.requires_grad_()

        def results(v):
            out = oneflash.attention(q, k, v, causal=True)
            return out, *torch.autograd.grad(out, q, k), oneflash.attention(q[:, :1], k, v)

        expected = results(v)
        torch.cuda.synchronize()
        context = torch.cuda.GreenContext.create(32, 0)
        torch.autograd.set_multithreading_enabled(False)  # its own thread has the primary context
        context.set_context()
        for _ in range(3):  # the first waits, to load its kernels
            late.fill_(torch.nan)
            torch.cuda._sleep(100_000_000)
            torch.testing.assert_close(results(late.copy_(v)), expected, atol=1e-2, rtol=2**-7)
        context.pop_context()
        torch.testing.assert_close(results(v), expected, atol=1e-2, rtol=2**-7)
    """)


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu_than_the_current_one(target):
    inputs = target.qkv(1, 200, 200, 2, 2, 64)
    check(*(x.to("cuda:1") for x in inputs))
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="k is on device cuda:0"):
        oneflash.attention(inputs[0].to("cuda:1"), *inputs[1:])


@pytest.mark.cuda
def test_tensors_on_a_gpu_and_the_cpu(target):
    q, k, v = target.qkv(None, 9, 9, 2, 2, 64)
    with pytest.raises(ValueError, match="cu_seqlens_q is on device cpu, but must be on cuda"):
        oneflash.varlen_attention(q, k, v, torch.tensor([0, 9]))


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.cuda
@pytest.mark.unguarded
def test_a_graph_captured_at_one_length_replays_at_another(target, monkeypatch):
    monkeypatch.setenv("ONEFLASH_CHECK", "1")  # it must not read lengths during capture
    q, k_cache, v_cache = target.qkv(2, 1, 5000, 8, 2, 128)
    new = dict(k=target.randn(2, 1, 2, 128), v=target.randn(2, 1, 2, 128))
    lengths = target.ints([100, 100])
    graph, out = captured(lambda: oneflash.cache_attention(q, k_cache, v_cache, lengths, **new))
    for values in ([900, 0], [3, 4999], [100, 100]):
        lengths.copy_(target.ints(values))
        exact = reference.cache_attention(q, k_cache.clone(), v_cache.clone(), lengths, **new)
        graph.replay()
        assert_output(out, None, exact)


@pytest.mark.cuda
@pytest.mark.unguarded
def test_a_graph_of_both_passes_replays_on_other_sequences(target):
    q, k, v = target.qkv(None, 600, 600, 4, 2, 64)
    dout, offsets = torch.randn_like(q), target.ints([0, 200, 400, 600])
    check(q, k, v, offsets, dout=dout, causal=True)
    graph, found = captured(lambda: results_of(q, k, v, offsets, dout=dout, causal=True))
    for values in ([0, 1, 1, 600], [0, 500, 530, 590]):
        offsets.copy_(target.ints(values))
        graph.replay()
        expected = check(q, k, v, offsets, dout=dout, causal=True)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=2**-7)


@pytest.mark.cuda
@pytest.mark.unguarded
def test_each_replay_draws_another_dropout_mask(target):
    inputs = target.qkv(1, 200, 200, 2, 2, 64)
    oneflash.attention(*inputs, dropout=0.1)
    graph, out = captured(lambda: oneflash.attention(*inputs, dropout=0.1))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert out.isfinite().all()
    assert not torch.equal(out, first)


@pytest.mark.cuda
@pytest.mark.per_device
@pytest.mark.timeout(90)
def test_capture_may_be_the_first_call_of_all(target):
    run_python("""
        import torch, oneflash
        x = torch.ones(1, 200, 2, 64, dtype=torch.float16, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outs = oneflash.attention(x, x, x), oneflash.cache_attention(x[:, :1], x, x, 150)
        graph.replay()
        assert all((out == 1).all() for out in outs)
    """)


@pytest.mark.cuda
@pytest.mark.unguarded
def test_out_of_memory_raises_and_the_next_call_works(target):
    q, k, v = target.qkv(1, 1, 9, 1, 1, 128)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        oneflash.attention(q.expand(1, 2**30, 4, 128), k, v)
    check(q, k, v)

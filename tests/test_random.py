"""Seeded random shapes, strides, types and options, against the float64 reference.

ONEFLASH_TEST_DRAWS is the number of draws for each back end, and ONEFLASH_TEST_SEED varies them.

A draw may have one key or one feature, where results cancel to nearly nothing. So an error is
measured against the size of the terms that were summed, where that is larger than the result.
"""

import functools
import os

import hypothesis
import pytest
import reference
import torch
from checks import (
    BF16,
    EPS,
    FP16,
    FP32,
    assert_lse,
    assert_max_scores,
    assert_output,
    assert_within,
    reference_options,
)
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers
from inputs import FORMS, OPTIONS, key_lists, make_cache, make_option, new_keys, rotary, view_of
from plans import candidate
from targets import EMULATED

import oneflash

SHARDS = 6  # of each test, so that xdist can spread them
DRAWS = -(-int(os.environ.get("ONEFLASH_TEST_DRAWS", "120")) // (2 * SHARDS))
SEED = int(os.environ.get("ONEFLASH_TEST_SEED", "0"))

# Hypothesis also draws the literals of whichever modules of ours have been imported, so a seed's
# draws would depend on the tests that ran earlier. It has no setting for that.
providers.is_local_module_file = lambda path: False

SECONDS = 120 + DRAWS * (40 if EMULATED else 1)
pytestmark = [pytest.mark.parametrize("shard", range(SHARDS)), pytest.mark.timeout(SECONDS)]

EDGES = st.sampled_from([16, 64, 80, 96, 128, 176, 192, 256])
LENGTH = st.integers(0, 300) | st.integers(1, 8) | st.builds(int.__add__, EDGES, st.integers(-1, 1))
DIM = st.sampled_from([64, 128, 32, 72, 96, 160, 192, 256, 512, 576]) | st.integers(1, 300)
BOUND = st.none() | st.integers(0, 200)
SHAPE = st.fixed_dictionaries(
    dict(
        dtype=st.sampled_from([BF16, FP16, BF16, FP16, FP32]),
        dim=DIM,
        value_dim=st.none() | st.none() | DIM,
        kv_heads=st.integers(1, 3),
        group=st.sampled_from([1, 1, 2, 3, 4, 7]),
        lengths=st.lists(st.tuples(LENGTH, LENGTH), min_size=1, max_size=3),
        seed=st.integers(0, 2**31),
        listed=st.none() | st.none() | st.integers(0, 150),
        plan=st.just("") | st.integers(0, 60),
    )
)
POSITIONAL = st.fixed_dictionaries(
    dict(causal=st.booleans()),
    optional=dict(window=st.tuples(BOUND, st.integers(0, 200)), chunk=st.integers(1, 200)),
)


def explore(target, guards, shard, trial, **strategies):
    served = []

    @hypothesis.seed(f"{SEED} {shard} {target.name}")
    @hypothesis.settings(
        max_examples=DRAWS,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],  # shrinking on a GPU or an emulator takes minutes
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
    )
    @hypothesis.given(shape=SHAPE, drawn=st.fixed_dictionaries(strategies))
    def run(shape, drawn):
        shape = dict(shape)
        scores = sum(queries * keys for queries, keys in shape["lengths"])
        if target.chip and scores * shape["kv_heads"] * shape["group"] * shape["dim"] > 3e7:
            shape.update(kv_heads=1, group=min(shape["group"], 2))  # or it takes minutes
        torch.manual_seed(shape.pop("seed"))
        try:
            with candidate(shape.pop("plan")):
                trial(target, **shape, **drawn)
            served.append(True)
        except oneflash.UnsupportedError:
            if not target.may_refuse:
                raise
        guards.check()

    run()
    print(f"{target.name}: {len(served)} of {DRAWS} draws served")
    if not served:
        pytest.skip("the back end refused every draw")


def assert_results(out, lse, exact, v):
    if out.shape[-1] >= 32:
        assert_output(out, lse, exact)
    else:
        size = max(x.nan_to_num().abs().max().item() if x.numel() else 0 for x in (exact[0], v))
        assert_within("out", out, exact[0], 3 * EPS[out.dtype] * size)
        assert_lse(lse, exact[1], out.dtype)


def sometimes_check_max(target, entry, inputs, options):
    if torch.initial_seed() % 3 == 0 and target.backend != "sm90":  # which leaves them to mma
        if target.backend == "mma" and "indices" in options:  # and that these to simt
            return
        _, largest = getattr(oneflash, entry)(*inputs, return_max_scores=True, **options)
        assert_max_scores(largest, entry, inputs, options)


def draw_out(target, like):
    """An array to fill, in one of the forms that a view can have."""
    return view_of(target, FORMS[torch.initial_seed() // 3 % len(FORMS)], like * torch.nan)


def draw_lists(target, q, kv_heads, count, keys):
    if count is None:
        return {}
    return dict(indices=key_lists(target, (*q.shape[:-2], *[kv_heads] * (count % 2), count), keys))


def sometimes_check_tangents(ours, exact, inputs, out):
    """The reference gives them as the transpose of its backward."""
    if torch.initial_seed() % 3 != 1 or not out.numel():
        return
    direction = [torch.randn_like(x) for x in inputs]
    found = torch.func.jvp(lambda *x: ours(x)[0], tuple(inputs), tuple(direction))[1]
    wide = (tuple(x.double() for x in each) for each in (inputs, direction))
    expected = torch.autograd.functional.jvp(lambda *x: exact(x)[0], *wide)[1]
    size = max(expected.abs().max(), out.abs().max(), 1)
    assert_within("the tangent", found, expected, 4 * EPS[out.dtype] * size)


def both_passes(
    target,
    dtype,
    dim,
    value_dim,
    kv_heads,
    group,
    lengths,
    listed,
    form,
    views,
    positional,
    names,
    scale,
    top_left,
):
    batch, heads = len(lengths), kv_heads * group
    query_lengths, key_lengths = zip(*lengths)
    queries, keys, offsets = max(query_lengths), max(key_lengths), ()
    options = dict(positional, top_left=top_left, scale=scale and scale * dim**-0.5)
    extents = (batch, queries, keys)
    if form == "packed":
        extents = (None, sum(query_lengths), sum(key_lengths))
        offsets = target.offsets(query_lengths), target.offsets(key_lengths)
    elif form == "padded":
        options.update(seqused_q=target.ints(query_lengths), seqused_k=target.ints(key_lengths))
    q, k, v = target.qkv(*extents, heads, kv_heads, dim, value_dim, dtype)
    tensors = q, k, v, target.randn(*q.shape[:-1], v.shape[-1], dtype=dtype)
    *inputs, dout = (view_of(target, view, x) if view else x for view, x in zip(views, tensors))
    for name in sorted(names):
        options.update(make_option(target, name, batch, queries, keys, heads))
    options.update(draw_lists(target, q, kv_heads, listed, keys))
    through_lse = options.pop("through_lse", False)
    if "dropout" in options:
        options["rng_state"] = torch.randint(2**62, (2,), device=target.device)
    learned = [name for name in ("bias", "sinks") if name in options]
    inputs += [options.pop(name) for name in learned]

    def call(module, leaves, **others):
        function = module.varlen_attention if offsets else module.attention
        return function(*leaves[:3], *offsets, **dict(zip(learned, leaves[3:])), **others)

    leaves = [x.detach().requires_grad_() for x in inputs]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    out, lse = call(oneflash, leaves, return_lse=True, **options)
    stated = reference_options(options, batch, heads, queries, keys)
    exact = call(reference, wide, **stated)
    assert_results(out, lse, exact, v)
    if torch.initial_seed() % 3 == 2:
        given = draw_out(target, out.detach())
        assert call(oneflash, inputs, out=given, **options) is given
        assert_results(given, lse, exact, v)
    if listed is None:
        ours = functools.partial(call, oneflash, return_lse=True, **options)
        sometimes_check_tangents(ours, functools.partial(call, reference, **stated), inputs, out)
    entry = "varlen_attention" if offsets else "attention"
    sometimes_check_max(
        target, entry, (*inputs[:3], *offsets), {**dict(zip(learned, inputs[3:])), **options}
    )

    dlse = torch.randn_like(lse).masked_fill(lse.isinf(), 0) * through_lse
    found = torch.autograd.grad(
        (out, lse)[: 1 + through_lse], leaves, (dout, dlse)[: 1 + through_lse]
    )
    # With each row's sum of dout * out as dlse, the term that softmax subtracts comes back.
    delta = (exact[0].detach() * dout).sum(-1).mT
    expected, uncancelled = (
        torch.autograd.grad(exact, wide, (dout.double(), each), True, materialize_grads=True)
        for each in (dlse.double(), delta)
    )
    for name, ours, theirs, terms in zip(["q", "k", "v", *learned], found, expected, uncancelled):
        assert ours.shape == theirs.shape
        if ours.numel():
            floor = delta.norm() + 1 if name == "sinks" else terms.abs().max().clamp(min=1)
            size = torch.maximum(theirs.abs().max(), floor)
            assert_within("d" + name, ours, theirs, 4 * max(EPS[dtype], EPS[ours.dtype]) * size)


def test_both_passes(target, guards, shard):
    view = st.none() | st.none() | st.sampled_from(FORMS)
    explore(
        target,
        guards,
        shard,
        both_passes,
        form=st.sampled_from(["dense", "packed", "padded"]),
        views=st.tuples(view, view, view, view),
        positional=POSITIONAL,
        names=st.sets(st.sampled_from(OPTIONS), max_size=3),
        scale=st.none() | st.sampled_from([0.0, -1.0, 0.5, 1.5]),
        top_left=st.booleans(),
    )


def cached(
    target,
    dtype,
    dim,
    value_dim,
    kv_heads,
    group,
    lengths,
    listed,
    page,
    queries,
    step,
    positional,
    names,
    num_splits,
    stretch,
):
    counts, filled = zip(*lengths)
    filled = [length * stretch for length in filled]
    batch, heads, capacity = len(lengths), kv_heads * group, max(filled) + 300
    options = dict(positional, num_splits=num_splits)
    lead = (batch, queries)
    if queries is None:
        lead, options["cu_seqlens_q"] = (sum(counts),), target.offsets(counts)
    (*caches, cache_seqlens), where = make_cache(
        target, filled, capacity, page, kv_heads, dim, dtype, 300
    )
    q = target.randn(*lead, heads, dim, dtype=dtype)
    if step != "read":
        options.update(new_keys(target, *lead, kv_heads, dim, dtype=dtype))
        options["cu_seqlens_k_new"] = options.get("cu_seqlens_q")
    if step in ("halves", "pairs") and dim > 1:
        options.pop("chunk", None)
        turned = min(value_dim or dim, dim) // 2 * 2 or 2
        options.update(rotary(target, capacity, turned, dtype), rotary_interleaved=step == "pairs")
    reach = -(-capacity // page) * page if page else capacity
    for name in sorted(names):
        options.update(make_option(target, name, batch, queries or 300, reach, heads))
    options.update(draw_lists(target, q, kv_heads, listed, max(filled)))
    copies = [cache.clone() for cache in caches]
    given = draw_out(target, q) if torch.initial_seed() % 3 == 2 else None
    out, lse = oneflash.cache_attention(
        q, *caches, cache_seqlens, return_lse=True, out=given, **where, **options
    )
    assert given is None or out is given
    stated = reference_options(options, 0, 0, 0, 0)
    # A back end may round rotated queries to their type, which alone can move an lse by 0.01.
    either = [
        reference.cache_attention(
            q, *copies, cache_seqlens, round_rotated_queries=rounds, **where, **stated
        )
        for rounds in (False, True)[: 1 + ("rotary_cos" in options)]
    ]
    exact = min(either, key=lambda results: (results[1] - lse).nan_to_num().abs().sum())
    assert_results(out, lse, exact, copies[1])
    torch.testing.assert_close(caches, copies, rtol=EPS[dtype], atol=1e-6, equal_nan=True)
    sometimes_check_max(
        target, "cache_attention", (q, *caches, cache_seqlens), {**where, **options}
    )


def test_caches(target, guards, shard):
    explore(
        target,
        guards,
        shard,
        cached,
        page=st.none() | st.sampled_from([16, 64, 256]) | st.integers(1, 300),
        queries=st.just(1) | st.integers(1, 6) | st.integers(7, 80) | st.none(),
        step=st.sampled_from(["read", "append", "halves", "pairs"]),
        positional=POSITIONAL,
        names=st.sets(
            st.sampled_from("softcap alibi batch_alibi sinks bias mask".split()), max_size=2
        ),
        num_splits=st.sampled_from([0, 0, 1, 3]),
        stretch=st.sampled_from([1, 1, 6]),  # so that keys are worth splitting
    )

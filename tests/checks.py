"""Compares oneflash with the float64 reference, within the bounds of docs/python.md."""

import pytest
import reference
import torch

import oneflash

BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
EPS = {FP16: 2.0**-10, BF16: 2.0**-7, FP32: 1e-5}

# These change how a result is computed, but not what it should be.
_HINTS = ("deterministic", "center_keys", "num_splits", "rng_state")


def name_of(value):
    """A readable test id."""
    if isinstance(value, dict):
        return ",".join(f"{key}={name_of(each)}" for key, each in value.items()) or "plain"
    if isinstance(value, (tuple, list)):
        return "x".join(map(name_of, value))
    if callable(value) and hasattr(value, "__name__"):  # its address differs between workers
        return value.__name__
    return {BF16: "bf16", FP16: "fp16", FP32: "fp32", FP8: "fp8"}.get(value) or str(value)


def cases(names, values):
    return pytest.mark.parametrize(names, values, ids=name_of)


CAUSAL = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
# Such tests share a worker, since a dozen at once would not fit a GPU's memory.
TAKES_GIGABYTES = pytest.mark.xdist_group("gigabytes")
COMPILES = pytest.mark.skipif(
    not torch._dynamo.is_dynamo_supported(), reason="this torch has no compiler for this Python"
)


def assert_within(name, got, expected, bound, rule=""):
    """Says where the errors are, so that one failed run is enough to find a fault."""
    assert got.shape == expected.shape, f"{name} has shape {got.shape}, not {expected.shape}"
    got, expected = got.detach().double(), expected.detach().double()
    error = (got - expected).abs().masked_fill(got == expected, 0)
    wrong = ~(error <= bound)
    if not wrong.any():
        return
    places = wrong.nonzero()
    worst = tuple(places[error[wrong].nan_to_num(torch.inf).argmax()].tolist())
    reach = list(zip(places.amin(0).tolist(), places.amax(0).tolist()))
    allowed = torch.as_tensor(bound).expand_as(error)[worst]
    raise AssertionError(
        f"{name} {tuple(got.shape)}: {len(places)} of {got.numel()} are wrong "
        f"({int(got.isnan().sum())} NaN), at indices within {reach}; at {worst} it is "
        f"{got[worst]:.6g}, not {expected[worst]:.6g} +- {allowed:.3g} {rule}"
    )


def assert_same_bits(name, got, expected):
    assert got.dtype == expected.dtype
    assert_within(name, got, expected, 0.0, "(the same bits)")


def _largest(x):
    return float(x.detach().abs().max()) if x.numel() else 0.0


def _against_plain(name, got, exact, plain, factor, allowance=0.0):
    """FlashAttention's own test: a small multiple of the error of ordinary low-precision code."""
    rounded = exact.detach().to(got.dtype)
    plain_error = _largest(plain.double() - rounded.double())
    jitter = 2 * _largest(((rounded.float() + 0.3).to(got.dtype).float() - 0.3) - rounded.float())
    bound = factor * plain_error + jitter + allowance
    # Where the exact value lies halfway between two neighbours, both are its rounding.
    ties = got.double() + rounded.double() == 2 * exact.detach()
    ties &= got == torch.nextafter(rounded, got.detach())
    assert_within(name, got, rounded.where(~ties, got), bound, f"({factor} x the plain error)")


def assert_lse(lse, exact, dtype):
    """Its error is that of a merge's weight. A large lse also has the rounding of its scores."""
    bound = {BF16: 0.01, FP16: 2 * EPS[FP16], FP32: 2 * EPS[FP32]}[dtype]
    rounding = 2.0**-20 * exact.nan_to_num(0, 0, 0).abs()
    assert_within("lse", lse, exact, (bound + rounding).clamp(max=0.01))


def assert_output(out, lse, exact, plain=None, factor=2, fp8=False):
    """`exact` is the reference's (out, lse), and `plain` its out at the input's precision."""
    exact_out, exact_lse = (x.detach() for x in exact)
    if lse is not None:
        assert lse.dtype == FP32
        assert_lse(lse, exact_lse, out.dtype)
    if fp8:
        # Rounding each probability to three bits of mantissa costs 2.6% on average.
        assert (out.double() - exact_out).norm() <= 0.04 * exact_out.norm()
    elif out.numel():
        # A short row can cancel to nearly nothing, so it is held to the whole tensor's size.
        size = exact_out.abs().amax(-1, True) if out.shape[-1] >= 32 else _largest(exact_out)
        subnormal = 2.0**-24 if out.dtype == FP16 else 0.0
        assert_within("out", out, exact_out, 3 * EPS[out.dtype] * size + subnormal, "(3 eps)")
    if plain is not None:
        _against_plain("out", out, exact_out, plain, factor)


def assert_gradient(name, got, exact, dtype):
    # A gradient that cancels to exactly 0, as with a single key, keeps float32's rounding.
    size = _largest(exact)
    bound = 4 * EPS[dtype] * size if size > 1e-9 else 1e-4
    assert_within(name, got, exact, bound, "(4 eps)")


def assert_gradients(found, exact, dtype):
    """Both are dq, dk and dv."""
    for name, ours, theirs in zip(("dq", "dk", "dv"), found, exact):
        assert_gradient(name, ours, theirs, dtype)


def assert_same_but_for_order(got, expected):
    """Two runs of a backward, whose sums may have been taken in another order."""
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=2**-7)


def reference_options(options, batch, heads, queries, keys):
    translated = {name: value for name, value in options.items() if name not in _HINTS}
    if isinstance(options.get("mask"), oneflash.BlockMask):
        translated["mask"] = options["mask"].to_dense()
    if options.get("dropout"):
        shape = (batch, heads, queries, keys)
        translated["keep"] = oneflash.dropout_mask(options["rng_state"], shape, options["dropout"])
    return translated


def assert_max_scores(largest, entry, inputs, options):
    """They have the bounds of lse, for either rounding of any rotated queries."""
    stated = reference_options({**options, "dropout": 0.0}, 0, 0, 0, 0)
    inputs = [x.detach().clone() if torch.is_tensor(x) else x for x in inputs]
    roundings = [dict(round_rotated_queries=x) for x in (False, True)] * ("rotary_cos" in options)
    model = getattr(reference, entry)
    either = [model(*inputs, largest=True, **stated, **x)[1].detach() for x in roundings or [{}]]
    exact = min(either, key=lambda each: (each - largest).nan_to_num().abs().sum())
    assert largest.dtype == FP32
    assert_lse(largest, exact, BF16 if inputs[0].dtype == FP8 else inputs[0].dtype)


def _run(function, inputs, offsets, options, cotangents=None, dtype=None):
    """Returns (out, lse), and a function that gives the gradients of `inputs`."""
    leaves = {name: x.detach().to(dtype or x.dtype) for name, x in inputs.items()}
    if cotangents is not None:
        for leaf in leaves.values():
            leaf.requires_grad_()
    q, k, v, *_ = leaves.values()
    if v.shape[-1] > 256 and inputs["v"].data_ptr() == inputs["k"].data_ptr():  # it stays in k
        v = leaves["v"] = k.detach()[..., : v.shape[-1]].requires_grad_(cotangents is not None)
    extra = {name: leaves[name] for name in ("bias", "sinks", "qv") if name in leaves}
    results = function(q, k, v, *offsets, **{**options, **extra})

    def gradients():
        pairs = [(x, c.to(x.dtype)) for x, c in zip(results, cotangents) if x.requires_grad]
        if not pairs:
            return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
        outputs, given = zip(*pairs)
        found = torch.autograd.grad(outputs, list(leaves.values()), given, materialize_grads=True)
        return dict(zip(leaves, found))

    return results, gradients


def check(
    q,
    k,
    v,
    *offsets,
    backward=True,
    normal=True,
    dout=None,
    through_lse=False,
    learned=("bias", "sinks", "qv"),
    **options,
):
    """Checks one call, packed if `offsets` are given. Returns out, lse and the gradients by name.

    `normal=False` is for inputs that are not standard normal, where only FlashAttention's own
    bound applies to gradients. Only the options in `learned` get gradients.
    """
    entry = "varlen_attention" if offsets else "attention"
    inputs = dict(q=q, k=k, v=v)
    inputs.update({name: options[name] for name in learned if name in options})
    if options.get("dropout"):
        options.setdefault("rng_state", torch.randint(2**62, (2,), device=q.device))
    cotangents = [] if backward else None
    ours = getattr(oneflash, entry)
    (out, lse), our_gradients = _run(
        ours, inputs, offsets, dict(options, return_lse=True), cotangents
    )
    assert out.dtype == (BF16 if q.dtype == FP8 else q.dtype)

    batch = len(offsets[0]) - 1 if offsets else len(q)
    stated = reference_options(options, batch, q.shape[-2], q.shape[-3], k.shape[-3])
    model = getattr(reference, entry)
    wide = None if q.dtype == FP8 else torch.float64
    exact, exact_gradients = _run(model, inputs, offsets, stated, cotangents, wide)
    plain = plain_gradients = None
    if q.dtype != FP32:  # in float32 ordinary code is as good as the reference
        rounding = dict(stated, plain=out.dtype)
        (plain, _), plain_gradients = _run(model, inputs, offsets, rounding, cotangents)
    capped = bool(options.get("softcap"))
    assert_output(out, lse, exact, plain, 3 if capped else 2, fp8=q.dtype == FP8)
    results = dict(out=out.detach(), lse=lse.detach())
    if not backward:
        return results

    cotangents.append(torch.randn_like(out) if dout is None else dout)
    if through_lse:
        cotangents.append(torch.randn_like(lse).masked_fill(lse.isinf(), 0))
    found, expected = our_gradients(), exact_gradients()
    ordinary = plain_gradients() if plain_gradients else {}
    for name, gradient in found.items():
        assert gradient.dtype == inputs[name].dtype
        if normal or q.dtype == FP32:
            coarser = max(q.dtype, gradient.dtype, key=EPS.get)
            assert_gradient("d" + name, gradient, expected[name], coarser)
        if name in ordinary and name in ("q", "k", "v", "qv"):
            allowance = 3e-4 if capped else 0.0
            _against_plain("d" + name, gradient, expected[name], ordinary[name], 3, allowance)
        results["d" + name] = gradient
    return results


def results_of(q, k, v, *offsets, dout, **options):
    """out, lse, dq, dk and dv of one call, unchecked."""
    function = oneflash.varlen_attention if offsets else oneflash.attention
    options["return_lse"] = True
    (out, lse), gradients = _run(function, dict(q=q, k=k, v=v), offsets, options, [dout])
    found = {"d" + name: gradient for name, gradient in gradients().items()}
    return dict(out=out.detach(), lse=lse.detach(), **found)


def check_cache(q, k_cache, v_cache, cache_seqlens, **options):
    """Checks cache_attention's results, and every byte of the caches after it."""
    wide = FP32 if k_cache.dtype == FP8 else k_cache.dtype
    before = [cache.to(wide, copy=True) for cache in (k_cache, v_cache)]
    out, lse = oneflash.cache_attention(
        q, k_cache, v_cache, cache_seqlens, return_lse=True, **options
    )
    stated = reference_options(options, 0, 0, 0, 0)
    after = [cache.clone() for cache in before]
    exact = reference.cache_attention(q, *after, cache_seqlens, **stated)
    for name, cache, expected in zip(("k_cache", "v_cache"), (k_cache, v_cache), after):
        assert torch.equal(cache.to(wide).isnan(), expected.isnan()), f"{name}: NaN came or went"
        expected = expected.double().nan_to_num()
        rotated = name == "k_cache" and "rotary_cos" in options
        bound = EPS[wide] * expected.abs() + 1e-6 if rotated else 0.0
        assert_within(name, cache.double().nan_to_num(), expected, bound)
    plain = None
    if q.dtype != FP32 and q.dtype != FP8:
        plain, _ = reference.cache_attention(q, *before, cache_seqlens, plain=q.dtype, **stated)
    factor = 5 if "alibi_slopes" in options else 3
    assert_output(out, lse, exact, plain, factor, fp8=q.dtype == FP8)
    return out, lse

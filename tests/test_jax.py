"""oneflash.jax on one device."""

import functools
import inspect
import shutil

import numpy
import pytest
import reference
import torch
from checks import BF16, FP8, FP16, FP32, assert_gradient, assert_output, cases, reference_options
from inputs import key_lists, make_cache, make_option, new_keys, rotary
from jax_support import assert_close, jax, normal, to_jax, to_torch, with_gradients
from programs import ROOT, run, run_python

import oneflash
import oneflash.jax as ours

jnp = jax.numpy
per_device = pytest.mark.per_device


@pytest.fixture
def device(target):
    if target.chip:
        pytest.skip("XLA cannot use an emulated GPU")
    with jax.default_device(jax.devices(target.device)[0]):
        yield target


def check(entry, q, k, v, *offsets, layout="bshd", **options):
    """out, lse and every gradient, against float64."""
    inputs = dict(
        q=q, k=k, v=v, **{n: options.pop(n) for n in ("bias", "sinks", "qv") if n in options}
    )
    key = jax.random.key(7)
    state = numpy.array(jax.random.bits(key, (4,), "uint32")).view("int64")
    batch = len(offsets[0]) - 1 if offsets else len(q)
    extents = batch, q.shape[-2], q.shape[-3], k.shape[-3]
    stated = reference_options(dict(options, rng_state=torch.tensor(state).to(q.device)), *extents)
    wide = {name: x.double().requires_grad_() for name, x in inputs.items()}
    exact = getattr(reference, entry)(**wide, **dict(zip(OFFSETS, offsets)), **stated)
    douts = torch.randn_like(exact[0]).to(q.dtype), torch.randn_like(exact[1]).float()
    douts[1][exact[1].isinf()] = 0
    expected = torch.autograd.grad(exact, list(wide.values()), [x.double() for x in douts])
    given = {name: to_jax(x) for name, x in (*options.items(), *zip(OFFSETS, offsets))}

    def attend(inputs):
        swap = (lambda x: x.swapaxes(1, 2)) if layout == "bhsd" else (lambda x: x)
        inputs = {
            name: swap(x) if name in ("q", "k", "v", "qv") else x for name, x in inputs.items()
        }
        extra = {"layout": layout} if layout == "bhsd" else {}
        function = getattr(ours, entry)
        out, lse = function(**inputs, **given, **extra, dropout_key=key, return_lse=True)
        return swap(out), lse

    @jax.jit
    def both_passes(inputs, douts):
        results, pull_back = jax.vjp(attend, inputs)
        return results, pull_back(douts)[0]

    results, gradients = both_passes(*jax.tree.map(to_jax, (inputs, douts)))
    assert_output(*(to_torch(x, q.device) for x in results), exact)
    for name, theirs in zip(inputs, expected):
        found = to_torch(gradients[name], q.device)
        assert found.dtype == inputs[name].dtype
        assert_gradient("d" + name, found, theirs, q.dtype)


OFFSETS = "cu_seqlens_q", "cu_seqlens_k"


def options_of(target, names, *extents):
    return {k: x for name in names.split() for k, x in make_option(target, name, *extents).items()}


@per_device
@cases(
    "dtype, dim, layout, names",
    [
        (BF16, 128, "bshd", ""),
        (FP16, 64, "bhsd", "bias mask sinks"),
        (FP32, 20, "bshd", "softcap batch_alibi dropout deterministic center_keys"),
    ],
)
def test_dense(device, dtype, dim, layout, names):
    inputs = device.qkv(2, 70, 150, 4, 2, dim, dtype=dtype)
    options = options_of(device, names, 2, 70, 150, 4)
    check("attention", *inputs, causal=True, layout=layout, **options)


@per_device
def test_indices_and_qv(device):
    options = dict(indices=key_lists(device, (2, 5, 30), 40), qv=device.randn(2, 5, 4, 48))
    check("attention", *device.qkv(2, 5, 40, 4, 2, 16, 48), causal=True, **options)


@per_device
def test_packed(device):
    inputs = device.qkv(None, 100, 160, 4, 1, 64, 32)
    offsets = device.offsets([30, 0, 65]), device.offsets([90, 5, 60])
    options = dict(window=(40, 3), scale=0.2, seqused_k=device.ints([80, 5, 60]))
    check("varlen_attention", *inputs, *offsets, **options)


@per_device
def test_max_scores_have_no_gradient_and_see_new_keys(device):
    def loss(q):
        out, largest = ours.attention(q, q, q, causal=True, return_max_scores=True)
        return out.sum() + largest.sum(), largest

    q = device.randn(2, 40, 2, 32, dtype=FP32)
    gradient, largest = jax.jit(jax.grad(loss, has_aux=True))(to_jax(q))
    assert_close(
        largest, to_jax(oneflash.attention(q, q, q, causal=True, return_max_scores=True)[1])
    )
    assert_close(
        gradient, jax.grad(lambda q: ours.attention(q, q, q, causal=True).sum())(to_jax(q))
    )

    new, cache = to_jax(q[:, 30:]), to_jax(q).at[:, 30:].set(0)
    _, found, k_cache, _ = ours.cache_attention(
        new, cache, cache, 30, k=new, v=new, causal=True, return_max_scores=True
    )
    assert_close(found, largest[..., 30:])
    assert_close(k_cache, to_jax(q))


@per_device
def test_a_block_mask_may_be_an_argument_of_jit(device):
    q, dense = normal(1, 200, 2, 32), numpy.random.rand(200, 200) < 0.3
    attend = jax.jit(lambda q, mask: ours.attention(q, q, q, mask=mask))
    assert_close(attend(q, oneflash.BlockMask.from_dense(dense)), attend(q, dense))
    with pytest.raises(ValueError, match="made for 100 queries"):
        attend(q, oneflash.BlockMask.from_dense(dense[:100]))


@per_device
def test_fp8_and_one_length_for_all(device):
    q, k, v = device.qkv(2, 3, 50, 4, 2, 64, dtype=FP8)
    scales = torch.full((2, 2), 0.5, device=q.device)
    exact = reference.attention(q, k[:, :40], v[:, :40], k_descale=scales)
    for length in (40, jnp.int32(40)):
        out = ours.cache_attention(*map(to_jax, (q, k, v)), length, k_descale=to_jax(scales))
        assert_output(to_torch(out, q.device), None, exact, fp8=True)


@per_device
@cases("page", [None, 16])
def test_a_donated_cache_is_updated_in_place(device, page):
    (*caches, lengths), options = make_cache(device, [5, 130], 256, page, room=2)
    options.update(new_keys(device, 2, 2, 2, 128), **rotary(device, 256, 64))
    q = device.randn(2, 2, 8, 128)
    step = functools.partial(ours.cache_attention, causal=True, return_lse=True)
    inputs, named = jax.tree.map(to_jax, ([q, *caches, lengths], options))
    before = [to_torch(x) for x in inputs[1:3]]
    expected = oneflash.cache_attention(
        q, *caches, lengths, causal=True, return_lse=True, **options
    )

    def assert_results(results):
        found = [to_torch(x, q.device) for x in results]
        torch.testing.assert_close(found, [*expected, *caches], equal_nan=True)

    assert_results(step(*inputs, **named))
    torch.testing.assert_close([to_torch(x) for x in inputs[1:3]], before, equal_nan=True)
    inputs[1:3] = [x + 0 for x in inputs[1:3]]  # in memory that XLA owns
    addresses = [x.unsafe_buffer_pointer() for x in inputs[1:3]]
    compiled = jax.jit(step, donate_argnums=(1, 2)).lower(*inputs, **named).compile()
    assert not [
        line for line in compiled.as_text().splitlines() if ",2,128]" in line and " copy(" in line
    ]
    results = compiled(*inputs, **named)
    assert [x.unsafe_buffer_pointer() for x in results[2:]] == addresses
    assert_results(results)


@per_device
@cases(
    "options",
    [
        dict(is_causal=True, scale=0.3, return_residual=True),
        dict(local_window_size=(30, 2), lengths=True),
        dict(local_window_size=9, bias=True, unbatched=True),
    ],
)
def test_dot_product_attention_is_jaxs(device, options):
    options = dict(options)
    lead = () if options.pop("unbatched", False) else (2,)
    inputs = [normal(*lead, 20, 4, 16), normal(*lead, 30, 2, 16), normal(*lead, 30, 2, 16)]
    if options.pop("bias", False):
        inputs.append(normal(4, 20, 30))
        options["mask"] = (numpy.random.rand(20, 30) < 0.7) | numpy.eye(20, 30, dtype=bool)
    if options.pop("lengths", False):
        options["query_seq_lengths"] = numpy.array([7, 99], "int32")
        options["key_value_seq_lengths"] = numpy.array([30, 11], "int32")
    if "return_residual" not in inspect.signature(jax.nn.dot_product_attention).parameters:
        options.pop("return_residual", None)

    def results(function):
        with jax.default_matmul_precision("highest"):
            return jax.jit(with_gradients(functools.partial(function, **options)))(*inputs)

    assert_close(results(ours.dot_product_attention), results(jax.nn.dot_product_attention))


def test_signatures():
    def defaults(function):
        return {name: x.default for name, x in inspect.signature(function).parameters.items()}

    assert (
        defaults(jax.nn.dot_product_attention).items()
        <= defaults(ours.dot_product_attention).items()
    )
    for name in ("attention", "varlen_attention", "cache_attention"):
        own = defaults(getattr(ours, name))
        own.pop("dropout_key", None)
        assert own.items() <= defaults(getattr(oneflash, name)).items()


def mapped_cases():
    """A function, its arguments, their mapped axes, and how many calls the library gets."""
    q, k, v = normal(3, 2, 9, 4, 8), normal(3, 2, 11, 2, 8), normal(3, 2, 11, 2, 8)
    offsets = numpy.array([[0, 3, 8], [0, 9, 9], [1, 2, 9]], "int32")
    keys = jax.random.key_data(jax.random.split(jax.random.key(0), 3))

    def biased(q, k, v, bias):
        return ours.attention(q, k, v, bias=bias, alibi_slopes=jnp.arange(4.0) / 9, causal=True)

    def packed(q, k, v, sinks, offsets=offsets[0]):
        return ours.varlen_attention(q[0], k[0], v[0], offsets, sinks=sinks)

    def dropped(q, k, v, key):
        return ours.attention(q, k, v, dropout=0.4, dropout_key=key)

    return {
        "into the batch": (
            biased,
            (q, k[0], v.swapaxes(0, 1), normal(9, 11)),
            (0, None, 1, None),
            1,
        ),
        "into the heads": (packed, (q, k, v, normal(3, 4)), (0, 0, 0, 0), 1),
        "offsets": (packed, (q, k, v, normal(4), offsets), (0, 0, 0, None, 0), 3),
        "dropout keys": (dropped, (q[0], k[0], v[0], keys), (None, None, None, 0), 3),
    }


@per_device
@cases("name", ["into the batch", "into the heads", "offsets", "dropout keys"])
def test_vmap(device, name):
    function, inputs, axes, calls = mapped_cases()[name]
    floats = sum(x.dtype == "float32" for x in inputs)

    @jax.jit
    def both_passes(*inputs):
        return with_gradients(lambda *x: function(*x, *inputs[floats:]))(*inputs[:floats])

    def example(index):
        return [
            x if axis is None else numpy.take(numpy.asarray(x), index, axis)
            for x, axis in zip(inputs, axes)
        ]

    lowered = jax.jit(jax.vmap(both_passes, axes)).lower(*inputs)
    assert ("stablehlo.while" in lowered.as_text()) == (calls > 1)
    singly = [both_passes(*example(index)) for index in range(3)]
    assert_close(lowered.compile()(*inputs), jax.tree.map(lambda *x: numpy.stack(x), *singly))


@per_device
def test_grad_of_nested_vmaps(device):
    q, k = normal(3, 1, 9, 2, 8), normal(2, 1, 7, 2, 8)

    def pairs(attend):
        one = jax.vmap(lambda q, k: attend(q, k, k), (None, 0))
        with jax.default_matmul_precision("highest"):
            return jax.jit(with_gradients(jax.vmap(one, (0, None))))(q, k)

    assert_close(pairs(ours.attention), pairs(jax.nn.dot_product_attention))


@per_device
def test_remat_recomputes_the_forward_unless_its_results_are_saved(device):
    q, key = normal(1, 20, 2, 16), jax.random.key(1)

    def loss(q):
        return jnp.sin(ours.attention(q, q, q, dropout=0.3, dropout_key=key)).sum()

    policy = jax.checkpoint_policies.save_only_these_names("oneflash_attention")
    found = []
    for function, passes in ((loss, 2), (jax.remat(loss), 3), (jax.remat(loss, policy=policy), 2)):
        compiled = jax.jit(jax.value_and_grad(function)).lower(q).compile()
        assert compiled.as_text().count('custom_call_target="oneflash_attention"') == passes
        found.append(compiled(q))
    assert_close(found[1:], found[:1] * 2)


@per_device
def test_plans_are_recorded_as_a_program_is_compiled(device):
    q = jax.ShapeDtypeStruct((1, 33, 2, 64), "bfloat16")
    with oneflash.record_plans() as plans:
        jax.jit(with_gradients(lambda q: ours.attention(q, q, q))).lower(q)
    assert sorted(plan.direction for plan in plans) == ["backward", "forward"]
    assert {plan.backend == "cpu" for plan in plans} == {device.device == "cpu"}


def test_without_jit():
    q = normal(2, 3, 2, 8)
    with jax.disable_jit():
        found = ours.attention(q, q, q)
    assert_close(found, ours.attention(q, q, q))


def test_empty_arrays():
    q = normal(2, 3, 2, 8)
    assert not ours.attention(q, q[:, :0], q[:, :0]).any()
    assert jax.vmap(ours.attention)(*[jnp.zeros((0, 2, 3, 2, 8))] * 3).shape == (0, 2, 3, 2, 8)


X = numpy.ones((2, 5, 4, 8), "float32")


def differentiated(function):
    return lambda: jax.make_jaxpr(jax.grad(lambda x: function(x).sum()))(X)


@pytest.mark.parametrize(
    "kind, pattern, call",
    [
        (ValueError, r"^k has shape \(2, 5, 4, 7\)", lambda: ours.attention(X, X[..., 1:], X)),
        (
            ValueError,
            r"^v has shape \(2, 5, 3, 8\)",
            lambda: ours.attention(X, X, X[:, :, 1:], layout="bhsd"),
        ),
        (TypeError, "^v has dtype float16", lambda: ours.attention(X, X, X.astype("float16"))),
        (
            TypeError,
            "^mask has dtype uint8",
            lambda: ours.attention(X, X, X, mask=X.astype("uint8")),
        ),
        (TypeError, "^k is a torch.Tensor", lambda: ours.attention(X, torch.tensor(X), X)),
        (TypeError, "^dropout_key is None", lambda: ours.attention(X, X, X, dropout=0.1)),
        (
            TypeError,
            "^scale is",
            differentiated(lambda x: ours.attention(X, X, X, scale=x[0, 0, 0, 0])),
        ),
        (ValueError, "^k_cache has 3 heads", lambda: ours.cache_attention(X, X[:, :, 1:], X, 1)),
        (
            TypeError,
            "^cache_seqlens is a builtins.list",
            lambda: ours.cache_attention(X, X, X, [1, 2]),
        ),
        (ValueError, "^key has shape", lambda: ours.dot_product_attention(X, X[:1], X)),
        (
            ValueError,
            "^local_window_size is -1",
            lambda: ours.dot_product_attention(X, X, X, local_window_size=-1),
        ),
        (
            ValueError,
            "^implementation is 'fa'",
            lambda: ours.dot_product_attention(X, X, X, implementation="fa"),
        ),
        (
            ValueError,
            "^k_descale is given",
            differentiated(lambda x: ours.attention(x, x, x, k_descale=X[:1, 0, :1, 0])),
        ),
        (
            ValueError,
            "^alibi_slopes gets no",
            differentiated(lambda x: ours.attention(x, x, x, alibi_slopes=x[0, 0, :, 0])),
        ),
        (
            oneflash.UnsupportedError,
            "no second",
            differentiated(jax.grad(lambda x: ours.attention(x, x, x).sum())),
        ),
    ],
)
def test_errors_name_the_argument(kind, pattern, call):
    with pytest.raises(kind, match=pattern):
        call()


def test_a_bad_offset_is_an_exception_on_a_cpu():
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match="cu_seqlens_q"):
        ours.varlen_attention(X[0], X[0], X[0], numpy.array([0, 9])).block_until_ready()


def test_neither_framework_is_imported_unasked():
    run_python("""
        import sys, oneflash
        assert not {"jax", "torch"} & set(sys.modules)
        import oneflash.jax
        assert "torch" not in sys.modules
    """)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_our_declarations_agree_with_xlas_header():
    includes = ("-I", ROOT / "src", "-isystem", jax.ffi.include_dir())
    run(
        "c++",
        "-std=c++20",
        "-fsyntax-only",
        "-DWITH_JAXLIB",
        *includes,
        ROOT / "tests/xla_ffi_check.cpp",
    )

"""Tangents and higher derivatives in torch, against float64."""

import contextlib
import functools
import weakref

import pytest
import reference
import targets
import torch
from checks import BF16, FP8, FP16, FP32, assert_gradient, cases, reference_options
from inputs import make_option
from test_sdpa_like_torch import activated
from test_torch import Bystander
from torch import func
from torch.autograd import forward_ad, functional
from torch.nn.functional import scaled_dot_product_attention as torchs
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

import oneflash
from flash_attn import flash_attn_func, flash_attn_varlen_func
from flash_attn_interface import flash_attn_func as fa3_func
from oneflash._options import make_options
from oneflash._torch import blocks, blockwise

pytestmark = pytest.mark.unguarded


def per_device(test):
    """An emulated GPU would add time, and nothing that test_each_back_end does not try."""
    return pytest.mark.per_device(pytest.mark.skipif(targets.EMULATED, reason="emulated")(test))


def assert_alike(found, expected, dtype=FP32):
    found, expected = _pytree.tree_leaves(found), _pytree.tree_leaves(expected)
    assert len(found) == len(expected)
    for index, (ours, theirs) in enumerate(zip(found, expected)):
        assert_gradient(f"result {index}", ours, theirs, dtype)


def by_duals(function, inputs, directions):
    with forward_ad.dual_level():
        return zip(
            *map(forward_ad.unpack_dual, function(*map(forward_ad.make_dual, inputs, directions)))
        )


def by_two_backwards(function, inputs, directions):
    """torch cannot differentiate the tangents of the reference's softmax."""
    return functional.jvp(function, tuple(inputs), tuple(directions), create_graph=True)


def every_derivative(push_forward, function, inputs, directions, cotangents):
    """Tangents; the gradients of a penalty on gradients; those of a loss on tangents."""
    inputs, directions, cotangents = (
        [x.detach().requires_grad_() for x in each] for each in (inputs, directions, cotangents)
    )
    results, tangents = push_forward(function, inputs, directions)
    tangents = [x.masked_fill(y.isinf(), 0) for x, y in zip(tangents, results)]
    seen = [x.masked_fill(y.isinf(), 0) for x, y in zip(cotangents, results)]
    first = torch.autograd.grad(results, inputs, seen, create_graph=True)
    second = torch.autograd.grad(first, inputs + cotangents, directions, retain_graph=True)
    return tangents, second, torch.autograd.grad(tangents, inputs + directions, cotangents)


def check(q, k, v, *offsets, layout="bshd", **options):
    entry = "varlen_attention" if offsets else "attention"
    inputs = dict(
        q=q, k=k, v=v, **{n: options.pop(n) for n in ("bias", "sinks", "qv") if n in options}
    )
    options["rng_state"] = torch.tensor([3, 4], device=q.device)
    batch = len(offsets[0]) - 1 if offsets else len(q)
    stated = reference_options(options, batch, q.shape[-2], q.shape[-3], k.shape[-3])

    def ours(q, k, v, *others):
        named = dict(zip(list(inputs)[3:], others), **options, return_lse=True)
        if layout == "bshd":
            return getattr(oneflash, entry)(q, k, v, *offsets, **named)
        out, lse = oneflash.attention(
            *(x.transpose(1, 2) for x in (q, k, v)), **named, layout=layout
        )
        return out.transpose(1, 2), lse

    def exact(q, k, v, *others):
        named = dict(zip(list(inputs)[3:], others), **stated)
        return getattr(reference, entry)(q, k, v, *offsets, **named)

    given = list(inputs.values())
    tensors = given, *([torch.randn_like(x) for x in each] for each in (given, ours(*given)))
    expected = every_derivative(
        by_two_backwards, exact, *_pytree.tree_map(torch.Tensor.double, tensors)
    )
    assert_alike(every_derivative(by_duals, ours, *tensors), expected, q.dtype)


@pytest.fixture(params=[500, 9000])
def small_blocks(request, monkeypatch):
    """They cut rows, or only heads and the batch."""
    monkeypatch.setattr(blocks, "MOST_SCORES", dict.fromkeys(("cpu", "cuda"), request.param))


@cases("dtype, dim", [(BF16, 128), (FP16, 64), (FP32, 24)])
def test_each_back_end(target, dtype, dim):
    check(*target.qkv(1, 70, 90, 4, 2, dim, dtype=dtype), causal=True)


@per_device
@cases(
    "names, options",
    [
        ("softcap batch_alibi bias", dict(scale=0.3, layout="bhsd")),
        ("sinks mask", dict(window=(5, 2))),
        ("dropout alibi", dict(chunk=8, top_left=True)),
        ("sinks", dict(causal=True)),
        ("", dict(causal=True)),
    ],
)
def test_options(target, small_blocks, names, options):
    for name in names.split():
        options = {**options, **make_option(target, name, 3, 29, 20, 4)}
    if "bias" in options:
        options["bias"] = options["bias"][0, :, :1].float()
    check(*target.qkv(3, 29, 20, 4, 2, 8, 12, dtype=FP32), **options)


@per_device
def test_qv(target):
    check(*target.qkv(1, 9, 12, 2, 1, 8, 12, dtype=FP32), qv=target.randn(1, 9, 2, 12, dtype=FP32))


@per_device
def test_a_block_mask(target):
    visible = torch.rand(2, 1, 140, 270, device=target.device) < 0.5
    visible[0, :, :128, :128], visible[1, :, :, 128:256] = True, False
    check(
        *target.qkv(2, 140, 270, 2, 1, 8, dtype=FP32), mask=oneflash.BlockMask.from_dense(visible)
    )


@per_device
def test_packed_sequences(target, small_blocks):
    offsets = target.offsets([9, 0, 25, 4]), target.offsets([20, 3, 15, 0])
    options = dict(
        bias=target.randn(4, 1, 25, 20, dtype=FP32), seqused_k=target.ints([17, 3, 15, 0])
    )
    check(
        *target.qkv(None, 40, 40, 4, 2, 8, dtype=FP32),
        *offsets,
        causal=True,
        dropout=0.2,
        **options,
    )


@per_device
def test_unused_rows_may_hold_nan(target):
    q, k, v = target.qkv(3, 9, 12, 2, 2, 8, dtype=FP32)
    q[0, 5:] = k[1:, 7:] = v[1:, 7:] = torch.nan
    check(q, k, v, seqused_q=target.ints([5, 9, 9]), seqused_k=target.ints([12, 7, 7]))


@per_device
def test_a_sequence_with_sinks_and_no_keys(target):
    options = dict(sinks=target.randn(2, dtype=FP32), seqused_k=target.ints([0, 4]))
    check(*target.qkv(2, 3, 4, 2, 1, 8, dtype=FP32), **options)


def heads_first(function):
    return lambda *inputs: function(*(x.transpose(1, 2) for x in inputs), is_causal=True).transpose(
        1, 2
    )


def packed(q, k, v):
    offsets = torch.arange(3, dtype=torch.int32, device=q.device) * 4
    flat = (x.flatten(0, 1) for x in (q, k, v))
    return flash_attn_varlen_func(*flat, offsets, offsets, 4, 4, causal=True).unflatten(0, (2, 4))


def merged(q, k, v):
    visible = torch.ones(4, 4, dtype=torch.bool, device=q.device).tril()
    parts = [
        oneflash.attention(q, k[:, half], v[:, half], mask=visible[:, half], return_lse=True)
        for half in (slice(2), slice(2, 4))
    ]
    return oneflash.merge(*zip(*parts))[0]


ROUTES = {
    "attention": functools.partial(oneflash.attention, causal=True),
    "fa2": functools.partial(flash_attn_func, causal=True),
    "fa2 varlen": packed,
    "fa3": functools.partial(fa3_func, causal=True),
    "merge": merged,
    "sdpa": heads_first(oneflash.scaled_dot_product_attention),
    "activated": heads_first(torchs),
}


def summed(f):
    return lambda x: f(x).sin().sum()


def pair(x):
    return torch.stack([x, x.cos()])


def tangent_of(f):
    return lambda x: func.jvp(f, (x,), (x.cos(),))[1]


def by_autograd(f, order):
    def derivative(x):
        x = x.detach().requires_grad_()
        y = f(x)
        for _ in range(order):
            (y,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y

    return derivative


def forward_over_backward(f, x):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(x.detach().requires_grad_(), x.cos())
        return [*forward_ad.unpack_dual(torch.autograd.grad(summed(f)(x), x)[0])]


def under_a_mode(f, x):
    with Bystander():
        return by_autograd(f, 2)(x)


COMMON = {
    "grad": lambda f, x: func.grad(summed(f))(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](x),
    "jvp": lambda f, x: tangent_of(f)(x),
    "vmap": lambda f, x: func.vmap(f)(pair(x)),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "hessian": lambda f, x: func.hessian(summed(f))(x),
    "jvp of vmap": lambda f, x: tangent_of(func.vmap(f))(pair(x)),
    "twice": lambda f, x: by_autograd(f, 2)(x),
    "forward_ad over backward": forward_over_backward,
}
RARE = {
    "grad of vmap": lambda f, x: func.grad(summed(func.vmap(f)))(pair(x)),
    "vmap of grad": lambda f, x: func.vmap(func.grad(summed(f)))(pair(x)),
    "vmap of vmap": lambda f, x: func.vmap(func.vmap(f), 1)(pair(pair(x))),
    "grad of grad": lambda f, x: func.grad(summed(func.grad(summed(f))))(x),
    "grad of jvp": lambda f, x: func.grad(summed(tangent_of(f)))(x),
    "jvp of jvp": lambda f, x: tangent_of(tangent_of(f))(x),
    "jvp of grad of jvp": lambda f, x: tangent_of(func.grad(summed(tangent_of(f))))(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "three times": lambda f, x: by_autograd(f, 3)(x),
    "hvp": lambda f, x: functional.hvp(summed(f), x, x.cos()),
    "vectorised hessian": lambda f, x: functional.hessian(summed(f), x, vectorize=True),
    "vectorised tangents": lambda f, x: functional.jacobian(
        f, x, vectorize=True, strategy="forward-mode"
    ),
    "jacobian penalty": lambda f, x: by_autograd(
        lambda x: functional.jacobian(f, x, create_graph=True, vectorize=True), 1
    )(x),
    "under a mode": under_a_mode,
}


def by_definition(q, k, v):
    """In operators to which torch can apply any transform."""
    weights = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 2).exp() * torch.ones(4, 4).to(q).tril()
    return ((weights / weights.sum(3, keepdim=True)) @ v.transpose(1, 2)).transpose(1, 2)


def assert_transforms(target, route, transforms):
    def of_one(attend):
        return lambda x: attend(x, x.flip(1) / 2, x.sin())

    x = target.randn(2, 4, 2, 4, dtype=FP32).clone()
    exact = of_one(by_definition)
    with activated() if route == "activated" else contextlib.nullcontext():
        for name, transform in transforms.items():
            with oneflash.record_plans() as plans:
                found = transform(of_one(ROUTES[route]), x)
            try:
                assert plans and "torch" not in [plan.backend for plan in plans]
                assert len(plans) <= 12, "vmap should not loop"
                assert_alike(found, transform(exact, x.double()))
            except AssertionError as error:
                raise AssertionError(name) from error


@per_device
@cases("route", list(ROUTES))
def test_transforms_by_each_route(target, route):
    assert_transforms(target, route, COMMON)


@per_device
@cases("name", list(RARE))
def test_rarer_transforms(target, name):
    assert_transforms(target, "fa2", {name: RARE[name]})


@per_device
@cases(
    "name, calls", [("bias", 1), ("sinks", 1), ("seqused_k", 1), ("offsets", 3), ("rng_state", 3)]
)
def test_vmap_joins_calls_where_it_can(target, name, calls):
    q, (_, k, v) = target.randn(2, 3, 5, 4, 8, dtype=FP32), target.qkv(2, 5, 7, 4, 2, 8, dtype=FP32)
    learned = {"sinks": target.randn(4, dtype=FP32)} if name == "sinks" else {}
    learned["bias"] = target.randn(5, 7, dtype=FP32)
    mapped = {
        "bias": target.randn(3, 2, 1, 1, 7, dtype=FP32) > -1,
        "sinks": target.randn(3, 2, 1, 1, 7, dtype=FP32) > -1,
        "seqused_k": target.ints([[7, 1], [0, 3], [5, 5]]),
        "offsets": target.ints([[0, 2, 5], [0, 5, 5], [1, 2, 3]]),
        "rng_state": target.ints([[1, 2], [3, 4], [5, 6]], torch.int64),
    }[name]

    def loss(q, k, learned, x):
        if name == "offsets":
            return oneflash.varlen_attention(q[0], k[0], v[0], x, **learned).sin().sum()
        option = {name if x.ndim == 1 else "mask": x, "dropout": 0.3 * (name == "rng_state")}
        return oneflash.attention(q, k, v, **learned, **option).sin().sum()

    first = func.grad(loss, (0, 1, 2))

    def both(q, x):
        return func.jvp(lambda *inputs: first(*inputs, x), (q, k, learned), (q, k, learned))

    with oneflash.record_plans() as plans:
        found = func.vmap(both, (1, 0))(q, mapped)
    assert [plan.direction for plan in plans].count(
        "forward"
    ) == 2 * calls  # one makes the tangents
    singly = [both(q[:, index], mapped[index]) for index in range(3)]
    assert_alike(found, [torch.stack(x) for x in zip(*map(_pytree.tree_leaves, singly))])


@per_device
def test_dropout_follows_vmaps_randomness(target):
    x = target.randn(1, 9, 2, 8).expand(2, -1, -1, -1, -1)
    for randomness in ("same", "different"):
        out = func.vmap(lambda x: oneflash.attention(x, x, x, dropout=0.5), randomness=randomness)(
            x
        )
        assert torch.equal(*out) == (randomness == "same")


@per_device
@pytest.mark.large
@pytest.mark.skipif(torch.__version__ < "2.11", reason="torch.compile may not see the transform")
def test_torch_compile_captures_jvp_and_leaves_duals_alone(target):
    def attend(x):
        return [ROUTES["fa2"](x, x.cos(), x) + ROUTES["activated"](x, x, x.sin())]

    def loss(x):
        return tangent_of(attend)(x)[0].square().sum()

    def with_duals(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(*attend(forward_ad.make_dual(x, x * 2))).tangent

    x = target.randn(1, 9, 2, 8, dtype=FP32).clone().requires_grad_()
    torch._dynamo.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    with activated():
        assert_alike(*([y, *torch.autograd.grad(y, x)] for y in (compiled(x), loss(x))))
    with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
        torch.compile(with_duals, fullgraph=True, backend="eager")(x)


class Peak(TorchDispatchMode):
    """The most elements that the tensors made inside have at one time."""

    now = most = 0

    def release(self, count):
        self.now -= count

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **(kwargs or {}))
        for x in _pytree.tree_leaves(results):
            if isinstance(x, torch.Tensor) and not operator.is_view:
                self.now += x.numel()
                weakref.finalize(x.untyped_storage(), self.release, x.numel())
        self.most = max(self.most, self.now)
        return results


def test_memory_is_linear(monkeypatch):
    monkeypatch.setitem(blocks.MOST_SCORES, "cpu", 2**16)
    peaks = []
    for tokens in (512, 1024):
        x = torch.randn(1, tokens, 1, 4)
        arrays = {"q": x, "k": x, "v": x, "dout": x, "q'1": x, "k'1": x}
        with Peak() as peak:
            blockwise.derive(make_options(), arrays, ("dq", "dk", "out"))
        peaks.append(peak.most)
    assert 2**16 < peaks[1] < 1.2 * peaks[0]


@pytest.mark.huge
@per_device
def test_65536_tokens(target):
    """Attention is linear in v, so its tangent by v is attention, and so on."""
    q, k, v = (x.clone().requires_grad_() for x in target.qkv(1, 65536, 65536, 1, 1, 64))
    change, dout = torch.randn_like(v), torch.randn_like(q)
    attend = functools.partial(oneflash.attention, causal=True)
    torch.cuda.reset_peak_memory_stats()
    tangent = func.jvp(lambda v: attend(q, k, v), (v,), (change,))[1]
    (dv,) = torch.autograd.grad(attend(q, k, v), v, dout, create_graph=True)
    second = torch.autograd.grad(dv, (q, k), change)
    assert torch.cuda.max_memory_allocated() < 2**31
    out = attend(q, k, change)
    assert_alike([tangent, second], [out, torch.autograd.grad(out, (q, k), dout)], BF16)


@pytest.mark.parametrize(
    "pattern, call",
    [
        ("^indices is given", lambda x: oneflash.attention(x, x, x, indices=X.int())),
        ("^qv has a tangent", lambda x: oneflash.attention(X, X, X, qv=x, k_descale=X[0, :1, 0])),
        ("^k has dtype torch.float8", lambda x: oneflash.attention(x, X.to(FP8), X.to(FP8))),
        (
            "^alibi_slopes has a tangent",
            lambda x: oneflash.attention(X, X, X, alibi_slopes=x[0, 0, 0]),
        ),
        ("^k is given", lambda x: oneflash.cache_attention(x, X + 0, X + 0, 0, k=X, v=X)),
    ],
)
def test_a_tangent_that_we_lack_is_refused_and_not_dropped(pattern, call):
    with pytest.raises(oneflash.UnsupportedError, match=pattern), forward_ad.dual_level():
        call(forward_ad.make_dual(X, X.cos()))


def test_an_option_that_the_blocks_do_not_know_is_refused(monkeypatch):
    monkeypatch.setattr(blocks, "_KNOWN_OPTIONS", blocks._KNOWN_OPTIONS - {"softcap"})
    func.hessian(lambda x: oneflash.attention(x, x, x).sum())(X)
    with pytest.raises(oneflash.UnsupportedError, match=r"^softcap is 2\.0"):
        func.hessian(lambda x: oneflash.attention(x, x, x, softcap=2.0).sum())(X)


X = torch.ones(1, 3, 2, 2)


def test_learned_slopes_are_refused_inside_vmap():
    attend = func.vmap(lambda slopes: oneflash.attention(X, X, X, alibi_slopes=slopes))
    with pytest.raises(ValueError, match="alibi_slopes requires a gradient"):
        func.grad(summed(attend))(torch.ones(3, 2))


def test_an_error_under_vmap_gives_the_callers_shapes():
    with pytest.raises(ValueError, match=r"k has shape \(1, 3, 2, 1\)"):
        func.vmap(lambda x: oneflash.attention(x, x[..., 1:], x))(pair(X))

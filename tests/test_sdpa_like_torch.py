"""A program cannot tell either of our scaled_dot_product_attentions from torch's, but by rounding.

Calls and ways to make them are drawn from a seed. ONEFLASH_TEST_SDPA_FACTOR multiplies the draws.
"""

import contextlib
import dataclasses
import functools
import io
import os
import random
import traceback

import pytest
import torch
from checks import BF16, FP16, FP32
from torch.autograd import forward_ad, grad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torchs
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import oneflash

pytestmark = [
    pytest.mark.per_device,
    pytest.mark.unguarded,
    pytest.mark.large,
    pytest.mark.timeout(600),
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(torch.__version__ < "2.5", reason="torch gives NaN for a row with no key"),
]

MORE = int(os.environ.get("ONEFLASH_TEST_SDPA_FACTOR", "1"))
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def laid_out(rng, shape, dtype, device):
    order = list(range(len(shape)))
    form = rng.choice(["dense", "dense", "rows first", "rows first", "shuffled", "sliced", "any"])
    if form == "rows first" and len(shape) > 2:
        order[-3:-1] = order[-2], order[-3]
    elif form == "shuffled":
        order[:-1] = rng.sample(order[:-1], len(order[:-1]))
    elif form == "any" and rng.random() < 0.3:
        rng.shuffle(order)
    stored = [shape[axis] for axis in order]
    if form == "sliced" and shape:
        stored[-1] *= 2
    x = torch.randn(stored, device=device)
    x = x < 0.7 if dtype == torch.bool else x.to(dtype)
    if form == "sliced" and shape:
        x = x[..., : shape[-1]]
    return x.permute([order.index(axis) for axis in range(len(shape))])


@dataclasses.dataclass
class Draw:
    tensors: list
    options: dict
    learned: list
    backends: list
    autocast: object

    def __str__(self):
        tensors = [(tuple(x.shape), x.stride(), x.dtype) for x in self.tensors]
        return str(dataclasses.replace(self, tensors=tensors).__dict__)

    def inputs(self):
        def copy(x):
            return x.new_empty_strided(x.shape, x.stride()).copy_(x)

        return [copy(x).requires_grad_(wish) for x, wish in zip(self.tensors, self.learned)]

    @contextlib.contextmanager
    def context(self):
        device = self.tensors[0].device.type
        with (
            sdpa_kernel(self.backends) if self.backends else contextlib.nullcontext(),
            torch.autocast(device, self.autocast, enabled=bool(self.autocast)),
        ):
            yield


def draw(rng, device, wild):
    """With `wild`, some calls are wrong, or beyond our kernels."""

    oddities = []

    def rarely():
        oddities.append(wild and rng.random() < 0.03)
        return oddities[-1]

    leading = rng.choice([(2, 4)] * 8 + [(1, 4), (3, 1), (), (3,), (2, 3, 2)])
    queries, keys = rng.choice([(1, 9), (7, 7), (7, 7), (5, 19), (19, 5), (40, 40)])
    dim = rng.choice([8, 16, 16, 12])
    options = {}
    key_leading = leading
    if leading and rng.random() < 0.2:
        options["enable_gqa"] = not rarely()
        key_leading = (*leading[:-1], max(leading[-1] // 2, 1))
    elif rng.random() < 0.1:
        key_leading = tuple(rng.choice([1, n]) for n in leading[rng.randrange(2) :])
    shapes = [(*leading, queries, dim), (*key_leading, keys, dim), (*key_leading, keys, dim)]
    if rng.random() < 0.1:
        shapes[2] = (*key_leading, keys, 24)
    dtype = torch.float64 if rarely() else rng.choice([FP32, FP32, BF16, FP16])
    dtypes = [rng.choice([FP32, torch.int32]) if rarely() else dtype for _ in "qkv"]
    if rng.random() < 0.4:
        extents = [rng.choice([1, n]) for n in (*leading, queries)] + [keys]
        shapes.append(tuple(extents[rng.choice([0, 0, -2, -3]) :]))
        dtypes.append(rng.choice([FP16, FP32]) if rarely() else rng.choice([torch.bool, dtype]))
    if rng.random() < (0.4 if len(shapes) == 3 else 0.1 * wild):
        options["is_causal"] = True
    if rng.random() < 0.3:
        options["scale"] = rng.choice([0.3, 0.05])
    if rarely():
        options["dropout_p"] = rng.choice([1.0, 1.5])
    for index, shape in enumerate(shapes):
        if rarely():
            shapes[index] = rng.choice([(2, *shape), shape[-1:], (0, *shape[1:]), (*shape[:-1], 3)])
    tensors = [laid_out(rng, *pair, device) for pair in zip(shapes, dtypes)]
    if device == "cuda" and dtypes[-1] == torch.bool and tensors[-1].numel():
        tensors[-1][..., 0] = True  # cuDNN gives a row with no key other values than zeros
    learned = [x.is_floating_point() and rng.random() < 0.8 for x in tensors]
    learned[0] = tensors[0].is_floating_point()
    learned[3:] = [wish and rng.random() < 0.3 for wish in learned[3:]]
    choices = [[]] * 12 + [[SDPBackend.MATH]] * 2 + [[each, SDPBackend.MATH] for each in FUSED]
    backends = rng.choice(choices + [FUSED, FUSED[:1], FUSED[1:2]] * wild)
    if device == "cuda" and any(oddities):  # torch crashes on repeating a call that cuDNN failed
        backends = [each for each in backends or [*FUSED, SDPBackend.MATH] if each != FUSED[2]]
    return Draw(tensors, options, learned, backends, rng.choice([None] * 6 + [BF16]))


# Each way takes a function of tensors and its inputs. It returns the result, then other tensors.


def learned(inputs):
    return [x for x in inputs if x.requires_grad]


def weights(out):
    return torch.linspace(-1, 2, out.numel(), device=out.device).cos().view(out.shape).to(out.dtype)


def backward(function, inputs):
    out = function(*inputs)
    return out, *grad(out, learned(inputs), weights(out))


def without_gradients(function, inputs, mode=torch.no_grad):
    with mode():
        return (function(*inputs),)


def twice(function, inputs):
    out = function(*inputs)
    first = grad(out, learned(inputs), weights(out), create_graph=True)
    return out, *first, *grad(first[0].float().square().sum(), inputs[0])


def batched_gradients(function, inputs):
    out = function(*inputs)
    douts = torch.stack([weights(out), -2 * weights(out)])
    return out, *grad(out, learned(inputs), douts, is_grads_batched=True)


def vmap_of_grad(function, inputs):
    out = function(*inputs)
    douts = torch.stack([weights(out), -2 * weights(out)])
    return out, *torch.vmap(lambda x: grad(out, learned(inputs), x, retain_graph=True))(douts)


def zero_gradient(function, inputs):
    out = function(*inputs)
    return out, *grad(out.sgn().sum(), learned(inputs))


def tangents(function, inputs):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(inputs[0], weights(inputs[0]))
        return forward_ad.unpack_dual(function(dual, *inputs[1:]))


def tangent_of_the_backward(function, inputs):
    out = function(*inputs)
    with forward_ad.dual_level():
        (dq,) = grad(out, inputs[0], forward_ad.make_dual(weights(out), 2 * weights(out)))
        return out, *forward_ad.unpack_dual(dq)


def func_vjp(function, inputs):
    out, pull_back = torch.func.vjp(lambda q: function(q, *inputs[1:]), inputs[0])
    return out, *pull_back(weights(out))


def vmap(function, inputs):
    queries = torch.stack([inputs[0], -inputs[0]])
    out = torch.vmap(lambda q: function(q, *inputs[1:]))(queries)
    return out, *grad(out, learned(inputs), weights(out))


def overwriting(function, inputs, which):
    """Where torch's kernel saves none of what is overwritten, the backward works."""
    copies = [x.clone() for x in inputs]
    out = function(*copies)
    result = out.clone()
    (out, *copies)[which].zero_()
    return result, *grad(result, learned(inputs), weights(out))


def mask_from_inference_mode(function, inputs):
    with torch.inference_mode():
        masks = [x.clone() for x in inputs[3:]]
    return backward(function, [*inputs[:3], *masks])


def checkpointed(function, inputs):
    return backward(functools.partial(checkpoint.checkpoint, function, use_reentrant=False), inputs)


def offloaded(function, inputs):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, torch.Tensor.clone):
        return backward(function, inputs)


class Bystander(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


def under_a_mode(function, inputs):
    with Bystander():
        return backward(function, inputs)


class Tagged(torch.Tensor):
    pass


def of_a_subclass(function, inputs):
    out = function(*(x.as_subclass(Tagged) for x in inputs))
    assert type(out) is Tagged
    return out, *grad(out, learned(inputs), weights(out))


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v, mask=None):
        return self.function(q, k, v, mask)


def traced(function, inputs, tracer):
    return backward(tracer(Module(function), tuple(inputs)), inputs)


def fx(module, inputs):
    return torch.fx.symbolic_trace(module)


def jit(module, inputs):
    return torch.jit.trace(module, inputs, check_trace=False)


def exported(module, inputs):
    """With dynamic lengths, and by way of a file."""
    lengths = [{axis: torch.export.Dim.AUTO for axis in range(x.ndim - 1)} for x in inputs]
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, inputs, dynamic_shapes=lengths), file)
    file.seek(0)
    return torch.export.load(file).module()


def compiled(module, inputs, dynamic):
    torch._dynamo.reset()
    return torch.compile(module, fullgraph=True, dynamic=dynamic, backend="aot_eager")


partial = functools.partial
WAYS = {  # with the number of draws
    "backward": (backward, 120),
    "no_grad": (without_gradients, 40),
    "inference_mode": (partial(without_gradients, mode=torch.inference_mode), 30),
    "twice": (twice, 40),
    "is_grads_batched": (batched_gradients, 30),
    "vmap of grad": (vmap_of_grad, 30),
    "zero gradient": (zero_gradient, 20),
    "tangents": (tangents, 30),
    "tangent of the backward": (tangent_of_the_backward, 30),
    "torch.func.vjp": (func_vjp, 20),
    "vmap": (vmap, 20),
    "overwritten result": (partial(overwriting, which=0), 30),
    "overwritten query": (partial(overwriting, which=1), 30),
    "overwritten mask": (partial(overwriting, which=-1), 40),
    "mask from inference mode": (mask_from_inference_mode, 30),
    "checkpoint": (checkpointed, 20),
    "saved tensor hooks": (offloaded, 20),
    "dispatch mode": (under_a_mode, 40),
    "subclass": (of_a_subclass, 20),
    "fx": (partial(traced, tracer=fx), 15),
    "jit": (partial(traced, tracer=jit), 15),
    "make_fx": (partial(traced, tracer=lambda module, inputs: make_fx(module)(*inputs)), 8),
    "export": (partial(traced, tracer=exported), 2),
    "compile": (partial(traced, tracer=partial(compiled, dynamic=False)), 2),
    "dynamic compile": (partial(traced, tracer=partial(compiled, dynamic=True)), 2),
}


@contextlib.contextmanager
def activated():
    oneflash.activate("sdpa")
    try:
        yield
    finally:
        oneflash.deactivate("sdpa")


def outcome(way, function, call):
    def bound(*tensors):
        return function(*tensors, **options)

    options = call.options
    try:
        with call.context():
            return way(bound, call.inputs())
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # or checkpoint's hooks would stay in force
        return error


def order_of_axes(x):
    """What `view` depends on. torch's own result may have gaps, after a padded head dim."""
    return sorted((axis for axis in range(x.ndim) if x.shape[axis] > 1), key=x.stride)


def assert_alike(found, expected):
    assert_same_values(found, expected)
    if expected[0].numel():
        assert order_of_axes(found[0]) == order_of_axes(expected[0])


def assert_same_values(found, expected):
    assert len(found) == len(expected)
    coarsest = max(torch.finfo(x.dtype).eps for x in expected)
    for ours, theirs in zip(found, expected):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert ours.requires_grad == theirs.requires_grad
        assert torch.equal(ours.isnan(), theirs.isnan())  # some kernels give it for dropout_p=1
        ours, theirs = (x.double().nan_to_num() for x in (ours, theirs))
        assert (ours - theirs).norm() <= max(6 * coarsest, 1e-4) * (theirs.norm() + 0.2)


def assert_fails_alike(name, call, expected, overridden, ours):
    lacks_derivative = "not implemented" in str(expected) or "does not support it" in str(expected)
    if name.startswith("overwritten") and "inplace operation" in str(expected):
        # Which operand torch's math kernel saves is an accident, so ours may succeed.
        assert isinstance(overridden, tuple) or "inplace operation" in str(overridden)
    elif isinstance(overridden, tuple) and (call.tensors[0].is_cuda or lacks_derivative):
        # A kernel may fail on a valid call for which torch chose it. Then ours must be right.
        assert "No available kernel" not in str(expected)
        by_math = dataclasses.replace(call, backends=[SDPBackend.MATH])
        if name == "vmap" and all(x.dtype in (call.autocast, torch.bool) for x in call.tensors):
            by_math.autocast = None  # it has no input to cast, and may break math inside vmap
        assert_same_values(overridden, outcome(WAYS[name][0], torchs, by_math))
    else:
        assert type(overridden) is type(expected)
        assert str(overridden).splitlines()[0] == str(expected).splitlines()[0]
    # Our own function also takes some calls that torch refuses.
    assert isinstance(ours, (tuple, RuntimeError, type(expected)))


@pytest.mark.parametrize("name", WAYS)
def test_like_torch(target, name):
    way, count = WAYS[name]
    if name == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    if target.device == "cuda":
        count = min(count, 40)  # cuDNN takes long over each new shape
    count *= MORE
    calls = [draw(random.Random(f"{name} {n}"), target.device, count > 10) for n in range(count)]
    before = [outcome(way, torchs, call) for call in calls]
    with activated(), oneflash.record_plans() as plans:
        after = [outcome(way, torchs, call) for call in calls]
    for number, (call, expected, overridden) in enumerate(zip(calls, before, after)):
        ours = outcome(way, oneflash.scaled_dot_product_attention, call)
        try:
            if isinstance(expected, Exception):
                assert_fails_alike(name, call, expected, overridden, ours)
                continue
            for found in (overridden, ours):
                if isinstance(found, Exception):
                    raise found
                assert_alike(found, expected)
        except Exception as error:
            raise AssertionError(f"draw {number}: {call}") from error
    assert sum(isinstance(each, tuple) for each in before) > count // 10
    assert any(plan.backend != "torch" for plan in plans)


FUNCTIONS = {"activated": torchs, "ours": oneflash.scaled_dot_product_attention}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@each_function
def test_a_second_derivative_under_dropout_uses_the_forwards_mask(target, function):
    x = target.randn(3, 9, 8, dtype=FP32).clone().requires_grad_()
    with activated():
        out = function(x, x, x, dropout_p=0.25)
    (by_kernels,) = grad(out, x, weights(out), retain_graph=True)
    (dx,) = grad(out, x, weights(out), create_graph=True)
    torch.testing.assert_close(dx, by_kernels, rtol=1e-4, atol=1e-4)
    assert grad(dx.square().sum(), x)[0].isfinite().all()


@each_function
def test_a_gradient_penalty_under_the_math_kernel(target, function):
    x = target.randn(2, 2, 9, 8, dtype=FP32).clone().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        expected = twice(torchs, [x, x.detach(), x.detach()])
    with activated():
        function(x, x.detach(), x.detach())  # what this prepares is for other kernels
        with sdpa_kernel(SDPBackend.MATH):
            assert_alike(twice(function, [x, x.detach(), x.detach()]), expected)


class Selecting(torch.nn.Module):
    """The number of keys depends on data."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, chosen):
        keys = x.index_select(-2, chosen.nonzero()[:, 0])
        torch._check(keys.shape[-2] > 1)
        return self.function(x, keys, keys)


@each_function
@pytest.mark.parametrize("heads", [(), (2,)])
def test_export_with_sizes_that_are_unbounded_or_depend_on_data(target, function, heads):
    def inputs(batch, rows):
        x = target.randn(batch, *heads, rows, 8, dtype=FP32).clone()
        return x, torch.arange(rows, device=target.device) % 3 > 0

    batch, rows = torch.export.dims("batch", "rows")
    sizes = [{0: batch, len(heads) + 1: rows}, {0: rows}]

    def export(function):
        return torch.export.export(Selecting(function), inputs(3, 9), dynamic_shapes=sizes)

    try:
        theirs = export(torchs)
    except RuntimeError as error:
        pytest.skip(f"torch alone cannot export it: {error}")
    other = inputs(5, 14)
    with activated(), oneflash.record_plans() as plans:
        program = export(function)
        found = program.module()(*other)
    assert [plan.backend != "torch" for plan in plans] == [True]
    assert_alike([found], [theirs.module()(*other)])
    if function is torchs:
        assert program.graph_module.code == theirs.graph_module.code

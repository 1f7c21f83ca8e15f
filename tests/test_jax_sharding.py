"""oneflash.jax on four CPU devices."""

import re

import numpy
import pytest
from checks import cases
from jax_support import assert_close, jax, normal, with_gradients

import oneflash.jax as ours

P = jax.sharding.PartitionSpec
ROWS = P("data", None, "model")
MOVES = "all-gather|all-to-all|collective-permute"


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def mesh_of(kind="Auto", shape=(2, 2)):
    devices = numpy.array(jax.devices("cpu")).reshape(shape)
    kinds = (getattr(jax.sharding.AxisType, kind),) * 2
    return jax.sharding.Mesh(devices, ("data", "model"), axis_types=kinds)


def placed(mesh, arrays, specs):
    return [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs)]


def assert_as_unsharded(function, inputs, specs, mesh, sharded_function=None):
    """Returns the compiled program's text."""
    expected = jax.jit(function)(*inputs)
    shards = placed(mesh, inputs, specs)
    compiled = jax.jit(sharded_function or function).lower(*shards).compile()
    assert_close(compiled(*shards), expected)
    return compiled.as_text()


def biased(q, k, v, bias, sinks):
    return ours.attention(q, k, v, bias=bias, sinks=sinks, causal=True)


def biased_inputs(key_heads):
    keys = [normal(4, 12, key_heads, 8) for _ in "kv"]
    key_spec = ROWS if key_heads > 1 else P("data")
    specs = ROWS, key_spec, key_spec, P(None, "model"), P("model")
    return (normal(4, 10, 4, 8), *keys, normal(1, 4, 10, 12), normal(4)), specs


@cases("kind, key_heads", [("Auto", 4), ("Auto", 2), ("Auto", 1), ("Explicit", 2)])
def test_batch_and_heads_gather_nothing(kind, key_heads):
    text = assert_as_unsharded(with_gradients(biased), *biased_inputs(key_heads), mesh_of(kind))
    assert not re.search(MOVES, text)
    assert "f32[2,10,2,8]" in text
    assert "f32[4,10,4,8]" not in text.partition("\n")[2]


@cases("manual", [("data", "model"), ("data",)])
def test_shard_map(manual):
    (inputs, specs), mesh = biased_inputs(2), mesh_of()
    inner = tuple(P(*(axis if axis in manual else None for axis in spec)) for spec in specs)
    mapped = jax.shard_map(
        biased, mesh=mesh, in_specs=inner, out_specs=inner[0], axis_names=set(manual)
    )
    text = assert_as_unsharded(with_gradients(biased), inputs, specs, mesh, with_gradients(mapped))
    assert "model" not in manual or not re.search(MOVES, text)


@cases("kind", ["Auto", "Explicit"])
def test_a_mapped_axis_may_be_sharded(kind):
    function = with_gradients(jax.vmap(lambda q, k: ours.dot_product_attention(q, k, k), (0, None)))
    inputs = normal(4, 10, 4, 8), normal(12, 2, 8)
    text = assert_as_unsharded(function, inputs, (ROWS, P(None, "model")), mesh_of(kind))
    assert not re.search(MOVES, text)


def test_packed_sequences_are_sharded_by_heads():
    offsets = numpy.array([0, 3, 12], "int32")
    function = with_gradients(lambda q, k: ours.varlen_attention(q, k, k, offsets))
    inputs, specs = (normal(12, 8, 8), normal(12, 4, 8)), [P(None, ("data", "model"))] * 2
    assert not re.search(MOVES, assert_as_unsharded(function, inputs, specs, mesh_of()))


def test_a_cache():
    def step(q, cache, new, lengths):
        return ours.cache_attention(q, cache, -cache, lengths, k=new, v=new)

    lengths = numpy.array([3, 0, 15, 7], "int32")
    inputs = normal(4, 1, 4, 8), normal(4, 16, 2, 8), normal(4, 1, 2, 8), lengths
    text = assert_as_unsharded(step, inputs, (ROWS, ROWS, ROWS, P("data")), mesh_of())
    assert not re.search(MOVES, text)


@cases("name", ["rows", "part of a group", "dropout"])
def test_what_cannot_be_split_is_gathered(name):
    options = dict(dropout=0.3, dropout_key=jax.random.key(0)) if name == "dropout" else {}
    function = with_gradients(lambda q, k: ours.attention(q, k, k, causal=True, **options))
    mesh, specs = {
        "rows": (mesh_of(), [P("data", "model")] * 2),
        "part of a group": (mesh_of(shape=(1, 4)), (ROWS, P())),
        "dropout": (mesh_of(), (ROWS, ROWS)),
    }[name]
    assert_as_unsharded(function, (normal(2, 8, 4, 8), normal(2, 8, 2, 8)), specs, mesh)

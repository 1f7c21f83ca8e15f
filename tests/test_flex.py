"""oneflash.flex_attention, uncompiled."""

import inspect
import math

import pytest
import torch
from checks import BF16, FP8, FP32, assert_output, assert_within, cases
from flex_checks import (
    BATCH,
    HEADS,
    KEYS,
    QUERIES,
    Damped,
    block_mask,
    causal,
    check_flex,
    exact_attention,
    exact_scores,
    grid_of,
    inputs,
)
from torch.nn.attention import flex_attention as theirs
from torch.utils._python_dispatch import TorchDispatchMode

import oneflash
from oneflash._torch.flex import chunks, kernels, mask_cache, masks, routes

SQUARE, DISTANCES = (BATCH, HEADS, QUERIES, KEYS), QUERIES + KEYS


def in_place(t):
    def score_mod(s, b, h, i, j):
        distance = i - j
        distance += KEYS
        return s + t[distance.clamp_(max=220)]

    return score_mod


def bucketed(t):
    def score_mod(s, b, h, i, j):
        far = 8 + ((i - j).abs().clamp(min=8).float() / 8.3).log2().long()
        return s + t[torch.where((i - j).abs() < 8, (i - j).abs(), far), h].to(s.dtype)

    return score_mod


# The features that the kernels must get, the shapes of the captured tensors, and the function.
RECOGNISED = {
    "identity": ("", [], lambda: lambda s, b, h, i, j: s),
    "scale": ("", [], lambda: lambda s, b, h, i, j: -(s * 3) / 4),
    "scale by head": ("", [(HEADS,)], lambda t: lambda s, b, h, i, j: s * t[h].sigmoid()),
    "softcap": ("softcap", [], lambda: lambda s, b, h, i, j: 2 * torch.tanh(s / 2)),
    "negative softcap": ("softcap", [], lambda: lambda s, b, h, i, j: (0.3 * s).tanh() * -2.5),
    "alibi": ("alibi_slopes", [], lambda: lambda s, b, h, i, j: s - (i - j).abs() / (9 + h)),
    "alibi twice": (
        "bias",
        [],
        lambda: lambda s, b, h, i, j: s + abs(i - j) / -50 + abs(i - j) / -50,
    ),
    "fixed indices": (
        "",
        [(2, HEADS)],
        lambda t: lambda s, b, h, i, j: s * t[1][h] / (4 + t[0, 1]),
    ),
    "learned alibi": ("bias", [(HEADS,)], lambda t: lambda s, b, h, i, j: s + t[h] * (j - i) / 50),
    "dense": ("bias", [SQUARE], lambda t: lambda s, b, h, i, j: s + t[b, h, i, j]),
    "dense, permuted": (
        "bias",
        [(KEYS + 5, 3, QUERIES)],
        lambda t: lambda s, b, h, i, j: t[j, -1, i] + s,
    ),
    "by key": ("bias", [(BATCH, KEYS)], lambda t: lambda s, b, h, i, j: 1 - s - t[b, j]),
    "table": (
        "bias",
        [(HEADS, DISTANCES)],
        lambda t: lambda s, b, h, i, j: s + t[h, j - i + QUERIES],
    ),
    "table, in place": ("bias", [(221,)], in_place),
    "buckets": ("bias", [(16, HEADS)], bucketed),
    "no score": ("bias", [(DISTANCES,)], lambda t: lambda s, b, h, i, j: t[i - j]),
    "hiding": ("bias", [], lambda: lambda s, b, h, i, j: torch.where(i > j, s, -math.inf)),
    "together": (
        "softcap bias",
        [(QUERIES, KEYS), (BATCH, HEADS, DISTANCES)],
        lambda t, u: (
            lambda s, b, h, i, j: (
                3 * torch.tanh(s / 3) - 0.01 * h * abs(i - j) + t[i, j] / 2 + u[b, h, i - j]
            )
        ),
    ),
}


def tensors_of(target, shapes, dtype=FP32):
    return [target.randn(*shape, dtype=dtype).requires_grad_() for shape in shapes]


@pytest.fixture
def features(monkeypatch):
    """The arrays and options that reach the library."""
    seen, run = set(), kernels.Pass.__init__

    def watch(self, direction, options, arrays, *others):
        seen.update(arrays, ["softcap"] if options.softcap else [])
        run(self, direction, options, arrays, *others)

    monkeypatch.setattr(kernels.Pass, "__init__", watch)
    return seen


@pytest.fixture
def small_pieces(monkeypatch):
    for module, budget in ((kernels, 128 * KEYS), (chunks, 40 * KEYS * BATCH * HEADS)):
        monkeypatch.setattr(module, "_SCORES_AT_ONCE", dict(cpu=budget, cuda=budget))
    monkeypatch.setattr(masks, "_TILES_AT_ONCE", dict(cpu=3, cuda=3))


@cases("dtype", [FP32, BF16])
@cases("name", RECOGNISED)
def test_score_functions_that_run_in_the_kernels(target, features, calls, name, dtype):
    wanted, shapes, make = RECOGNISED[name]
    check_flex(inputs(target, dtype=dtype), make, tensors_of(target, shapes, dtype))
    assert calls == dict(forward=1, backward=1)
    assert features & {"softcap", "alibi_slopes", "bias"} == set(wanted.split())


@cases("mask", ["none", "window", "tiles"])
@cases("name", ["table", "table, in place", "together"])
def test_a_square_is_made_in_pieces(target, small_pieces, calls, name, mask):
    mask = {
        "none": None,
        "window": block_mask(target, lambda b, h, i, j: (i - j < 20) & (j - i < 9)),
        "tiles": block_mask(target, lambda b, h, i, j: (i + j + h) % 3 > 0, lead=(None, HEADS)),
    }[mask]
    _, shapes, make = RECOGNISED[name]
    check_flex(inputs(target, dtype=BF16), make, tensors_of(target, shapes), mask)
    assert (calls["backward"] > 1) == (name == "together" or not target.uses_hopper_kernels())
    assert (calls["forward"] > 1) == (name == "together")


@cases("dim", [64, 128, 256])
@cases("queries, keys", [(70, 200), (200, 2)])
def test_hopper_sums_a_tables_gradient_in_one_call(target, small_pieces, calls, dim, queries, keys):
    if not target.uses_hopper_kernels():
        pytest.skip("the others make it in pieces")
    qkv = [x.transpose(1, 2) for x in target.qkv(2, queries, keys, 2, 1, dim)]
    table = tensors_of(target, [(2, queries + keys)])
    check_flex(qkv, lambda t: lambda s, b, h, i, j: s + t[h, j - i + queries], table)
    assert calls == dict(forward=1, backward=1)


def test_alibi_with_a_sign_needs_a_causal_mask(target, features):
    def make(t):
        return lambda s, b, h, i, j: s + torch.exp2(-2.0 - h) * (j - i) + t[b, j]

    check_flex(
        inputs(target), make, tensors_of(target, [(BATCH, KEYS)]), block_mask(target, causal)
    )
    assert {"alibi_slopes", "bias"} <= features


def test_indices_as_transformers_writes_them(target, calls):
    q, k, v = inputs(target)
    bias, shared = target.randn(BATCH, 1, QUERIES, KEYS), target.randn(1, HEADS, QUERIES, KEYS)

    def score_mod(s, b, h, i, j):
        return s + bias[b][0][i][j] + shared[b, h, i, j]

    out = oneflash.flex_attention(q, k, v, score_mod, enable_gqa=True)
    assert_output(out, None, exact_attention(q, k, v, lambda s, *_: s + bias + shared))
    assert calls["forward"] == 1


def test_hidden_scores_may_index_outside_a_table_or_give_nan(target):
    def make(t):
        clamp = (lambda x: x.clamp(0, 9)) if t.dtype == torch.float64 else (lambda x: x)
        return lambda s, b, h, i, j: s + t[clamp(i - j)] - (1.0 + i - j).log()

    mask = block_mask(target, lambda b, h, i, j: (j <= i) & (i - j < 10))
    check_flex(inputs(target), make, tensors_of(target, [(10,)]), mask)


OTHERS = {
    "applies sigmoid to the score": ([], lambda: lambda s, b, h, i, j: s.sigmoid()),
    "on both sides of mul": ([()], lambda t: lambda s, b, h, i, j: t * s * s / 9),
    "applies tanh to more": ([(KEYS,)], lambda t: lambda s, b, h, i, j: torch.tanh(s + t[j])),
    "varies with the key": ([(KEYS,)], lambda t: lambda s, b, h, i, j: s * t[j].cos()),
    "applies elu": ([], lambda: lambda s, b, h, i, j: torch.nn.functional.elu(s)),
    "for each query and key": (
        [(HEADS, QUERIES, 3), (KEYS, 3)],
        lambda t, u: lambda s, b, h, i, j: s + (t[h, i] * u[j]).sum(-1) + u[j].max(-1).values,
    ),
    "a derivative of its own": ([(KEYS,)], lambda t: lambda s, b, h, i, j: Damped.apply(s + t[j])),
}


@pytest.mark.per_device
@cases("reason", OTHERS)
def test_any_other_function_is_exact_and_warns_once(target, small_pieces, reason):
    shapes, make = OTHERS[reason]
    mask = block_mask(target, lambda b, h, i, j: j < i, size=32)
    check_flex(inputs(target), make, tensors_of(target, shapes), mask, slow=reason)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.itemsize)
        return result


@pytest.mark.filterwarnings("ignore:oneflash")
@cases("score", [lambda s: s, torch.sigmoid])
def test_memory_is_linear(monkeypatch, small_pieces, score):
    monkeypatch.setattr(routes, "is_traced", lambda: False)  # so that the mode sees inside
    x, table = torch.randn(1, 1, 1500, 8), torch.randn(3000, requires_grad=True)
    with Largest() as largest:
        out = oneflash.flex_attention(x, x, x, lambda s, b, h, i, j: score(s) + table[i - j])
        out.sum().backward()
    assert 128 * 1500 // 4 < largest.elements < 1500**2 / 8


@pytest.mark.per_device
@pytest.mark.filterwarnings("ignore:oneflash")
@cases(
    "score_mod",
    [
        None,
        lambda s, b, h, i, j: s.relu() - h,
        lambda s, b, h, i, j: -3 * (s / 2).tanh() - (i - j).abs() / 9,
        lambda s, b, h, i, j: s + (i * j + h) % 3,
    ],
)
def test_max_scores(target, score_mod):
    q, k, v = (x.requires_grad_() for x in inputs(target))
    mask = block_mask(target, lambda b, h, i, j: j < i)
    request = theirs.AuxRequest(max_scores=True)
    out, aux = oneflash.flex_attention(q, k, v, score_mod, mask, None, True, return_aux=request)
    assert aux.lse is None and not aux.max_scores.requires_grad
    assert_within(
        "max", aux.max_scores, exact_scores(q, k, score_mod, mask.mask_mod).amax(-1), 1e-4
    )
    assert_output(out, None, exact_attention(q, k, v, score_mod, mask.mask_mod))


@cases("size", [128, 64, 48, (256, 16), 1])
def test_a_block_mask_of_any_size(target, small_pieces, size):
    ids = torch.arange(300, device=target.device) // target.ints([[140], [90]])
    mask = block_mask(
        target, lambda b, h, i, j: ids[b, i] == ids[b, j], 300, 270, (BATCH, None), size
    )
    check_flex(inputs(target, 300, 270, BF16), mask=mask)


@cases(
    "mask_mod,is_window",
    [
        (causal, True),
        (theirs.and_masks(causal, lambda b, h, i, j: i - j < 40), True),
        (lambda b, h, i, j: (j - i).abs() <= 130, True),
        (lambda b, h, i, j: j < i + 1000, True),
        (lambda b, h, i, j: j < i, False),
        (lambda b, h, i, j: (i - j) % 2 == 0, False),
        (lambda b, h, i, j: 2 * j <= i, False),
        (lambda b, h, i, j: j > i + 1000, False),
    ],
)
def test_a_window_needs_no_tiles(target, features, mask_mod, is_window):
    check_flex(inputs(target, dtype=BF16), mask=block_mask(target, mask_mod))
    assert ("mask_tiles" not in features) == is_window


@cases("mask_mod", [None, causal, lambda b, h, i, j: (j + b) % 4 != h])
@cases("size", [64, 256, 40])
def test_the_lists_overrule_mask_mod(target, mask_mod, size):
    rows, columns = -(-300 // size), -(-330 // size)
    states = torch.randint(3, (1, 1, rows, columns), device=target.device)
    lists = [x for n in (1, 2) for x in theirs._dense_to_ordered(states == n)]
    mask = theirs.BlockMask.from_kv_blocks(*lists, size, mask_mod, (300, 330))
    q, k, v = inputs(target, 300, 330, BF16)
    b, h, i, j = grid_of(q, k)
    state = states[0, 0, i // size, j // size]
    visible = (state == 2) | (state == 1) & (mask_mod(b, h, i, j) if mask_mod else True)
    check_flex((q, k, v), mask=mask, visible=visible)


@pytest.fixture
def conversions(monkeypatch):
    made, convert = [], mask_cache.convert
    monkeypatch.setattr(mask_cache, "convert", lambda *a, **k: made.append(1) or convert(*a, **k))
    return made


@pytest.mark.per_device
@cases("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_is_converted_again_only_after_a_change(target, conversions, mode):
    def mask_mod(b, h, i, j):
        return (j + state["tensor"] * 1) % state["number"] > 0

    def attend(count, seen=KEYS):
        for _ in range(2):
            out = oneflash.flex_attention(q, k, v, None, mask, enable_gqa=True)
        assert len(conversions) == count
        exact = exact_attention(q, k, v, None, lambda *at: mask_mod(*at) & (at[3] < seen))
        assert_output(out, None, exact)

    with mode():
        q, k, v = inputs(target)
        shift = target.ints(0)
        state = {"number": 3, "tensor": shift}
        mask = block_mask(target, mask_mod)
        attend(1)
        shift += 1
        attend(2)
        state["tensor"] = target.ints(2)
        attend(3)
        state["number"] = 4
        attend(4)
        mask.kv_num_blocks.fill_(1)
        attend(5, seen=128)


@cases("queries", [1, QUERIES])
def test_a_conversion_that_may_not_wait(target, monkeypatch, queries):
    monkeypatch.setattr(mask_cache, "converted", lambda *given: masks.convert(*given, False))
    mask = block_mask(target, lambda b, h, i, j: j <= i + 128, queries, 400, size=64)
    check_flex(inputs(target, queries, 400, BF16), mask=mask)


@pytest.mark.per_device
@pytest.mark.cuda
@pytest.mark.unguarded
def test_a_cuda_graph_follows_a_captured_tensor(target):
    (q, k, v), shift = inputs(target, dtype=BF16), target.ints(0)
    mask = block_mask(target, lambda b, h, i, j: (j + shift) % 3 > 0)
    oneflash.flex_attention(q, k, v, None, mask, enable_gqa=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = oneflash.flex_attention(q, k, v, None, mask, enable_gqa=True)
    shift += 1
    graph.replay()
    assert_output(out, None, exact_attention(q, k, v, None, mask.mask_mod))


@pytest.mark.per_device
@pytest.mark.filterwarnings("ignore")
def test_it_agrees_with_torch(target, monkeypatch):
    monkeypatch.setattr(theirs, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    ours, torchs = (inspect.signature(x.flex_attention).parameters for x in (oneflash, theirs))
    assert [(x.name, x.kind, x.default) for x in ours.values()] == [
        (x.name, x.kind, x.default) for x in torchs.values()
    ]
    q, k, v = inputs(target)
    mask = block_mask(target, lambda b, h, i, j: j < i + b, lead=(BATCH, None))
    given = q, k[:1], v[:1, ..., :16], lambda s, b, h, i, j: s + j / (h + 50), mask, 0.3, True, True
    for found, expected in zip(oneflash.flex_attention(*given), theirs.flex_attention(*given)):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        assert found.ndim == 3 or found.stride() == expected.stride()


@pytest.mark.filterwarnings("ignore:oneflash")
def test_other_types_and_no_elements():
    q = torch.randn(1, 2, 5, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: oneflash.flex_attention(x, x, x), q, fast_mode=True)
    with pytest.raises(oneflash.UnsupportedError, match="twice"):
        out = oneflash.flex_attention(q, q, q)
        torch.autograd.grad(out.sum(), q, create_graph=True)[0].sum().backward()
    x = q.detach().float()
    with torch.autocast("cpu"):
        assert oneflash.flex_attention(x, x.bfloat16(), x).dtype == BF16
    low = x.to(FP8)
    assert_output(oneflash.flex_attention(x, low, low), None, exact_attention(x, low, low))
    out, lse = oneflash.flex_attention(q, q[:, :, :0], q[:, :, :0], return_lse=True)
    assert not out.any() and (lse == -math.inf).all()
    assert not torch.autograd.grad(out.sum(), q)[0].any()


X, LEARNED = torch.zeros(2, 4, 8, 16), torch.zeros(8, requires_grad=True)


def mask_of(mask_mod, queries=8):
    return theirs.create_block_mask(mask_mod, None, None, queries, 8, "cpu")


@pytest.mark.parametrize(
    "error,message,changes",
    [
        (TypeError, "key is None", dict(key=None)),
        (ValueError, r"query has shape \(4, 8, 16\)", dict(query=X[0])),
        (TypeError, "value has dtype torch.float16", dict(value=X.half())),
        (ValueError, "key has shape .* dim of 16", dict(key=X[..., :8])),
        (ValueError, "value has shape", dict(value=X[:, :, :4])),
        (ValueError, "key has 2 heads.*enable_gqa", dict(key=X[:, :2], value=X[:, :2])),
        (TypeError, "block_mask is a torch.Tensor", dict(block_mask=X > 0)),
        (ValueError, "made for 9 queries", dict(block_mask=lambda: mask_of(causal, 9))),
        (RuntimeError, "sliced BlockMask", dict(block_mask=lambda: mask_of(causal)[:, :, :])),
        (
            ValueError,
            "mask_mod captures a tensor that requires a gradient",
            dict(
                block_mask=lambda: mask_of(lambda b, h, i, j: LEARNED.detach()[j] < LEARNED.sum())
            ),
        ),
        (TypeError, "score_mod is a builtins.int", dict(score_mod=3)),
        (TypeError, "score_mod returned None", dict(score_mod=lambda *_: None)),
        (ValueError, r"score_mod returned shape \(8,\)", dict(score_mod=lambda s, *_: s + LEARNED)),
        (ZeroDivisionError, "by zero", dict(score_mod=lambda *_: 1 / 0)),
        (TypeError, "scale is 'x'", dict(scale="x")),
        (TypeError, "kernel_options is a builtins.int", dict(kernel_options=1)),
        (TypeError, "return_aux is a builtins.bool", dict(return_aux=True)),
        (ValueError, "both given", dict(return_lse=True, return_aux=theirs.AuxRequest())),
    ],
)
def test_errors_name_what_is_wrong(error, message, changes):
    given = {"query": X, "key": X, "value": X, **changes}
    if callable(given.get("block_mask")):
        given["block_mask"] = given["block_mask"]()
    with pytest.raises(error, match=message):
        oneflash.flex_attention(**given)

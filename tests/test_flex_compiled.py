"""flex_attention under torch's compiler and tracers, and activate("flex")."""

import io

import pytest
import torch
from checks import assert_output, cases
from flex_checks import (
    HEADS,
    KEYS,
    QUERIES,
    Damped,
    block_mask,
    causal,
    check_flex,
    exact_attention,
    inputs,
)
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.flex_attention import flex_attention as imported_earlier
from torch.utils.flop_counter import FlopCounterMode

import oneflash
from oneflash._torch.flex import compiling, mask_cache

pytestmark = [pytest.mark.per_device, pytest.mark.large, pytest.mark.timeout(120)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def activated():
    oneflash.activate("flex", "flex")
    yield
    oneflash.deactivate("flex")


def compiled(function=oneflash.flex_attention, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, **{"fullgraph": True, **options})


def table_of(target):
    return target.randn(HEADS, QUERIES + KEYS, dtype=torch.float32).requires_grad_()


@cases(
    "slow,score",
    [(None, lambda s: 3 * torch.tanh(s / 3)), ("sigmoid", torch.sigmoid), ("traced", Damped.apply)],
)
def test_both_passes(target, slow, score):
    def make(t):
        return lambda s, b, h, i, j: score(s) + t[h, i - j]

    ids = torch.arange(KEYS, device=target.device) // 70
    mask = block_mask(target, theirs.and_masks(causal, lambda b, h, i, j: ids[i] == ids[j]))
    flex = compiled(fullgraph=slow != "traced")
    check_flex(inputs(target), make, [table_of(target)], mask, slow=slow, flex=flex)


def test_lengths_and_captured_numbers_may_change(target, calls):
    flex = compiled(dynamic=True)
    for queries, width, cap in ((150, 20, 2.0), (140, 33, 2.0), (140, 33, 3.0)):

        def make(cap=cap, width=width):
            return lambda s, b, h, i, j: cap * torch.tanh(s / cap) - abs(i - j) / width

        def near(width):
            return lambda b, h, i, j: i - j < width

        mask = block_mask(target, near(width), queries)
        check_flex(inputs(target, queries), make, mask=mask, flex=flex)
    assert calls == dict(forward=3, backward=3)


def test_a_buffer_that_compiled_code_reuses_is_not_taken_for_unchanged(target, monkeypatch):
    """Inductor writes a later value into the same tensor, and leaves its version alone."""
    (q, k, v), shift, graphs = inputs(target), target.ints(0), []
    lists = block_mask(target, lambda b, h, i, j: j % 2 == 0).as_tuple()[2:6]

    def attend(by):
        mask = theirs.BlockMask(
            (QUERIES, KEYS), *lists, *[None] * 4, (128, 128), lambda b, h, i, j: (j + by) % 3 > 0
        )
        return oneflash.flex_attention(q, k, v, None, mask, enable_gqa=True)

    converted, buffer = mask_cache.converted, target.ints(0)

    def from_one_buffer(mask, shape):
        graphs.append(mask.origins)
        buffer.data.copy_(*mask.mask_mod.captured)
        return converted(mask._replace(mask_mod=mask.mask_mod._replace(captured=[buffer])), shape)

    expected = attend(shift + 1), attend(shift + 2)
    monkeypatch.setattr(mask_cache, "converted", from_one_buffer)
    found = compiled(lambda x: (attend(x + 1), attend(x + 2)))(shift)
    torch.testing.assert_close(found, expected)
    assert [origins[:4] for origins in graphs] == [[mask_cache.OUTSIDE] * 4] * 2


@pytest.mark.unguarded
def test_an_exported_program_is_saved_and_trains(target):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(table_of(target))

        def forward(self, q, k, v):
            def score_mod(s, b, h, i, j):
                return s + self.table[h, i - j]

            return oneflash.flex_attention(q, k, v, score_mod, enable_gqa=True)

    model, qkv, file = Model(), tuple(x.contiguous() for x in inputs(target)), io.BytesIO()
    torch.export.save(torch.export.export(model, qkv, strict=False), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert "oneflash.flex_forward" in loaded.code
    found, expected = (torch.autograd.grad(m(*qkv).sum(), m.table) for m in (loaded, model))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_text_in_saved_programs_keeps_its_meaning(target):
    score_mod = (
        '[["input",[["int",0]],[],0],["captured",[["int",0]],[],1],["input",[["int",4]],[],0],'
        '["load",[["node",1],["node",2]],[],0],["torch.Tensor.add",[["node",0],["node",3]],[],0]]'
    )
    mask_mod = (
        '[["input",[["int",4]],[],0],["number",[["int",0]],[],0],'
        '["torch.lt",[["node",0],["node",1]],[],0]]'
    )
    (q, k, v), t = inputs(target), table_of(target)[0].detach()
    lists = list(block_mask(target, lambda b, h, i, j: j < 70).as_tuple()[2:4])
    out, lse, _ = torch.ops.oneflash.flex_forward(
        q, k, v, [t], [], lists, score_mod, [], mask_mod, [70], [128, 128], "? ?", 32**-0.5, False
    )
    exact = exact_attention(q, k, v, lambda s, b, h, i, j: s + t[j], lambda b, h, i, j: j < 70)
    assert_output(out, lse, exact)


def test_it_is_counted_as_attention(target):
    q, k, v = inputs(target)
    with FlopCounterMode(display=False) as counter:
        oneflash.flex_attention(q, k, v, enable_gqa=True)
    assert counter.get_total_flops() == 4 * q.numel() * KEYS


@cases("compile", [False, True])
def test_activation_reaches_earlier_imports(target, activated, calls, compile):
    flex = compiled(imported_earlier) if compile else imported_earlier
    mask = block_mask(target, causal)
    check_flex(inputs(target), lambda: lambda s, b, h, i, j: s / 2, mask=mask, flex=flex)
    assert calls == dict(forward=1, backward=1)


@pytest.mark.filterwarnings("ignore")
def test_deactivation_gives_torch_its_function_back(target, activated, calls):
    (q, k, v), flex = inputs(target), compiled(imported_earlier, "eager")
    with torch.no_grad():
        ours = flex(q, k, v, enable_gqa=True)
        oneflash.deactivate("flex")
        torchs = flex(q, k, v, enable_gqa=True)
    assert calls["forward"] == 1
    torch.testing.assert_close(ours, torchs, atol=1e-4, rtol=1e-4)


def test_what_torch_compiles_faster_stays_with_torch(target, activated, calls, monkeypatch):
    def score_mod(s, b, h, i, j):
        return s.sigmoid()

    def watch(*given):
        options.append(given[7])
        return torchs_call(*given)

    options, torchs_call = [], compiling._torchs_call
    monkeypatch.setattr(compiling, "_torchs_call", watch)
    q, k, v = inputs(target)
    with torch.no_grad():
        out = compiled(imported_earlier, "eager")(q, k, v, score_mod, enable_gqa=True)
    assert_output(out, None, exact_attention(q, k, v, score_mod))
    assert options and not calls and not any("ONEFLASH" in str(each) for each in options)

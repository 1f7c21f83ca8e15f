"""Making and drawing a BlockMask. test_options.py uses them in calls."""

import pickle
import tracemalloc
from xml.etree import ElementTree

import numpy
import pytest
import torch
from checks import FP16, cases, check
from inputs import key_lists
from plans import launches, plans_of

import oneflash
from oneflash import BlockMask, _block_mask
from oneflash._masks import documents, lists, ranges, tiles


@pytest.fixture(params=["table", "lists"])
def form(request, monkeypatch):
    """Only a long mask would be kept in lists."""
    monkeypatch.setattr(lists, "are_smaller", lambda tiles, shape: request.param == "lists")


@cases("shape", [(1, 1), (128, 128), (130, 300), (3, 257, 100), (2, 3, 200, 129), (0, 5), (5, 0)])
@cases("share", [0.0, 0.5, 1.0])
def test_a_dense_mask_comes_back(shape, share):
    dense = torch.rand(shape) < share
    mask = BlockMask.from_dense(dense)
    assert torch.equal(mask.to_dense(), dense[(None,) * (4 - dense.ndim)])
    assert share == 0.5 or (mask.tiles == int(share)).all()
    assert str(mask).startswith("BlockMask(shape=")


def test_a_function_is_evaluated_in_chunks(monkeypatch):
    monkeypatch.setattr(_block_mask, "_CHUNK_SCORES", 128 * 256)

    def visible(batch, head, query, key):
        assert query.size * key.size <= 128 * 256 or batch.ndim == 4
        return (key <= query + 50 * head) | (key < 200 * batch)

    mask = BlockMask.from_function(visible, 300, 700, batch=2, heads=3)
    assert numpy.array_equal(mask.to_dense(), visible(*numpy.ogrid[:2, :3, :300, :700]))
    assert torch.equal(mask.to("cpu").to_dense(), torch.from_numpy(mask.to_dense()))


def assert_stands_for(mask, dense):
    """Also that no tile is stored as partly visible which is hidden or whole."""
    dense = torch.as_tensor(dense)
    assert torch.equal(torch.as_tensor(mask.to_dense()), dense)
    states = [torch.as_tensor(x.tiles).clamp(max=2) for x in (mask, BlockMask.from_dense(dense))]
    assert torch.equal(*states)


@cases("order", ["sorted", "shuffled", "relabelled", "recurring", "all different"])
def test_documents(form, order):
    ids = torch.randint(7, (2, 2200))
    ids = {
        "sorted": ids.sort().values,
        "shuffled": ids,
        "relabelled": torch.randn(7)[ids.sort().values],
        "recurring": ids.sort().values % 3 - 1,
        "all different": torch.arange(4400).view(2, -1),
    }[order]
    assert_stands_for(BlockMask.from_documents(ids), (ids[:, :, None] == ids[:, None])[:, None])
    assert BlockMask.from_documents(ids[:, :0]).shape == (2, 1, 0, 0)


def test_documents_cost_only_their_partly_visible_tiles(monkeypatch):
    compared = []
    monkeypatch.setattr(documents, "pack", lambda x: compared.append(len(x)) or tiles.pack(x))
    mask = BlockMask.from_documents(numpy.random.permutation(30)[numpy.arange(30000) // 1000])
    assert sum(compared) == (mask.tiles > 1).sum()


@cases("queries,keys,count", [(700, 900, 4), (512, 256, 2), (300, 130, 40), (1, 1, 1), (9, 0, 0)])
def test_ranges(form, monkeypatch, queries, keys, count):
    monkeypatch.setattr(ranges, "_PIECES_AT_ONCE", 5)
    rows, columns = (
        (torch.randint(n + 1, (6, count, 2)) * 1.4 - 0.2 * n).long().clamp(0, n).sort().values
        for n in (queries, keys)
    )
    causal = torch.rand(6, count) < 0.5
    dense = torch.zeros(6, 1, queries, keys, dtype=torch.bool)
    for place in numpy.ndindex(6, count):
        part = dense[place[0], 0, slice(*rows[place]), slice(*columns[place])]
        seen = torch.ones_like(part)
        part |= seen.tril(part.shape[1] - part.shape[0]) if causal[place] else seen
    assert_stands_for(BlockMask.from_ranges(rows, columns, queries, keys, causal=causal), dense)


def test_ranges_in_lists():
    spans = [(0, 200), (200, 300)]
    ids, seen = numpy.arange(300) // 200, numpy.tri(300, dtype=bool)
    mask = BlockMask.from_ranges(spans, spans, 300, 300, causal=True)
    assert_stands_for(mask, ((ids[:, None] == ids) & seen)[None, None])
    assert BlockMask.from_ranges([], [], 300, 300).density == 0


def block_lists(queries, keys, sizes, device="cpu"):
    rows, columns = -(-queries // sizes[0]), -(-keys // sizes[1])
    indices = torch.randint(-1, columns, (2, 2, rows, 6), device=device)
    counts = torch.randint(7, (2, 2, rows), device=device)
    used = indices.where(torch.arange(6, device=device) < counts[..., None], -1)
    chosen = (used[..., None] == torch.arange(columns, device=device)).any(-2)
    dense = chosen.repeat_interleave(sizes[0], 2).repeat_interleave(sizes[1], 3)
    return indices, counts, dense[..., :queries, :keys]


@cases("sizes", [(64, 64), (128, 128), (64, 128), (128, 64)])
@cases("queries,keys", [(256, 512), (300, 130), (1, 449), (70, 200)])
def test_blocks(form, queries, keys, sizes):
    indices, counts, dense = block_lists(queries, keys, sizes)
    for kind in (torch.Tensor.int, torch.Tensor.numpy):
        mask = BlockMask.from_blocks(
            kind(indices), queries, keys, counts=kind(counts), block_size=sizes
        )
        assert_stands_for(mask, dense)
        padded = indices.where(torch.arange(6) < counts[..., None], -3)
        assert_stands_for(
            BlockMask.from_blocks(kind(padded), queries, keys, block_size=sizes), dense
        )


def test_blocks_read_no_values(form):
    indices = torch.empty(2, 512, 51, dtype=torch.int32, device="meta")
    mask = BlockMask.from_blocks(indices, 32768, 32768, counts=indices[..., 0], block_size=64)
    assert mask.shape == (1, 2, 32768, 32768)


@cases("dim", [64, 128])
def test_attention_over_blocks(target, form, dim):
    indices, counts, dense = block_lists(200, 330, (64, 64), target.device)
    mask = BlockMask.from_blocks(indices, 200, 330, counts=counts, block_size=64)
    assert torch.equal(mask.to_dense(), dense)
    plans = plans_of(lambda: check(*target.qkv(2, 200, 330, 2, 1, dim), mask=mask))
    assert target.backend != "sm90" or launches(plans[0], "_fine")


@cases("options", [{}, dict(causal=True), dict(window=(200, 9), deterministic=True)])
@cases("heads", [1, 4])
def test_attention_over_lists(target, monkeypatch, heads, options):
    monkeypatch.setattr(lists, "are_smaller", lambda *_: True)
    shown = torch.rand(1, heads, 3, 5, device=target.device) < 0.5
    dense = shown.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :300, :600]
    dense[..., 140:, 260:300] ^= True
    check(
        *target.qkv(1, 300, 600, 4, 2, 32, dtype=FP16), mask=BlockMask.from_dense(dense), **options
    )


def test_lists_longer_than_a_warp(target, monkeypatch):
    monkeypatch.setattr(lists, "are_smaller", lambda *_: True)
    mask = BlockMask.from_dense(target.randn(3, 9000) > 0)
    check(*target.qkv(1, 3, 9000, 1, 1, 32), mask=mask, causal=True, top_left=True, normal=False)
    check(*target.qkv(1, 3, 9000, 1, 1, 32), mask=mask, indices=key_lists(target, (1, 3, 40), 9000))


def test_lists_may_hold_anything(target, monkeypatch):
    monkeypatch.setattr(lists, "are_smaller", lambda *_: True)
    mask = BlockMask.from_dense(target.randn(260, 260) > 0)
    q = target.randn(1, 260, 1, 32).clone().requires_grad_()
    wild = target.ints([-(2**31), -1, 0, 1, 2, 3, 7, 2**31 - 1])
    for x in mask._lists.values():
        x.copy_(wild[torch.randint(len(wild), x.shape)])
    assert oneflash.attention(q, q, q, mask=mask).isfinite().all()
    torch.autograd.grad(oneflash.attention(q, q, q, mask=mask).sum(), q)


def test_lists_are_pickled_moved_and_exported(monkeypatch):
    monkeypatch.setattr(lists, "are_smaller", lambda *_: True)
    mask, x = BlockMask.from_documents(torch.arange(300) // 170), torch.randn(1, 300, 1, 8)
    expected = oneflash.attention(x, x, x, mask=mask.to_dense())

    class Model(torch.nn.Module):
        def forward(self, x, mask):
            return oneflash.attention(x, x, x, mask=mask)

    exported = torch.export.export(Model(), (x, mask)).module()
    for copy in (pickle.loads(pickle.dumps(mask)), mask.to("cpu")):
        assert copy.nbytes == mask.nbytes
        torch.testing.assert_close(exported(x, copy), expected)
    mask.tiles[:] = 0
    assert not Model()(x, mask).any()


@pytest.mark.per_device
@pytest.mark.cuda
def test_blocks_do_not_wait_for_the_gpu(target, form):
    indices, counts, _ = block_lists(300, 330, (64, 64), target.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        mask = BlockMask.from_blocks(indices, 300, 330, counts=counts, block_size=64)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert mask.bits.is_cuda


@cases("queries, keys", [(300, 130), (128, 250)])
def test_blocks_are_compiled_whole(form, queries, keys):
    indices, counts, dense = block_lists(queries, keys, (64, 64))

    def attend(q, k):
        mask = BlockMask.from_blocks(indices, queries, keys, counts=counts, block_size=64)
        return oneflash.attention(q, k, k, mask=mask)

    q, k = torch.randn(2, queries, 2, 8), torch.randn(2, keys, 2, 8)
    out = torch.compile(attend, backend="aot_eager", fullgraph=True)(q, k)
    torch.testing.assert_close(out, oneflash.attention(q, k, k, mask=dense))


@pytest.mark.per_device
def test_masks_are_made_on_the_device_of_their_input(target):
    ids = target.ints([0] * 170 + [1] * 130)
    spans = target.ints([[0, 170], [170, 300]])
    dense = ids[:, None] == ids
    for mask in (
        BlockMask.from_documents(ids),
        BlockMask.from_ranges(spans, spans, 300, 300),
        BlockMask.from_dense(dense.T),
        BlockMask.from_function(lambda b, h, i, j: ids[i] == ids[j], 300, 300, like=ids),
    ):
        assert torch.equal(mask.to_dense()[0, 0], dense)


def test_memory_follows_the_partly_visible_tiles():
    ids = numpy.arange(131072) // 3000
    tracemalloc.start()
    mask = BlockMask.from_documents(ids)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert mask.nbytes < 5e6
    assert peak < 20e6  # the dense mask takes 17 GB
    assert 0.02 < mask.density < 0.03


def test_ten_times_the_tokens_take_ten_times_the_memory():
    short, long = (BlockMask.from_documents(numpy.arange(n) // 3000) for n in (10**5, 10**6))
    assert long.nbytes <= 12 * short.nbytes


def test_drawing():
    mask = BlockMask.from_function(lambda batch, head, query, key: key <= query, 384, 384)
    assert mask.draw() == "▒▒····\n██▒▒··\n████▒▒"
    assert mask.draw(width=2) == "▒▒"
    with pytest.raises(IndexError, match="head is 2, but the mask has only 1"):
        mask.draw(head=2)
    assert len(ElementTree.fromstring(mask._repr_svg_()).findall("{*}rect")) == 1 + 6


def test_errors():
    with pytest.raises(TypeError, match=r"mask has dtype torch\.float32, but must be bool"):
        BlockMask.from_dense(torch.ones(4, 4))
    with pytest.raises(TypeError, match="the result of visible has dtype int"):
        BlockMask.from_function(lambda batch, head, query, key: query - key, 4, 4)
    with pytest.raises(ValueError, match="keys is -1"):
        BlockMask.from_function(numpy.less, 4, -1)
    x = torch.zeros(1, 100, 1, 8)
    with pytest.raises(ValueError, match="made for 90 queries and 90 keys, but the call has 100"):
        oneflash.attention(x, x, x, mask=BlockMask.from_documents(torch.zeros(90)))
    with pytest.raises(ValueError, match="made for 90 queries, but the call has 100"):
        oneflash.cache_attention(x, x, x, 90, mask=BlockMask.from_documents(torch.zeros(90)))
    with pytest.raises(TypeError, match=r"make it with like=q, or pass mask\.to"):
        oneflash.attention(x, x, x, mask=BlockMask.from_documents(numpy.zeros(100)))
    with pytest.raises(ValueError, match=r"^mask\.tiles has shape \(3, 1, 1, 1\)"):
        oneflash.attention(x, x, x, mask=BlockMask.from_documents(torch.zeros(3, 100)))


@pytest.mark.parametrize(
    "error,message,visible,queries",
    [
        (TypeError, "visible is None", None, 4),
        (TypeError, "the result of visible is a builtins.bool", lambda *_: True, 4),
        (ValueError, r"visible has shape \(3,\).*\(4, 4\)", lambda *_: numpy.ones(3, bool), 4),
        (ValueError, f"queries is {2**30 + 1}.* to {2**30}", numpy.less, 2**30 + 1),
    ],
)
def test_from_function_names_what_is_wrong(error, message, visible, queries):
    with pytest.raises(error, match=message):
        BlockMask.from_function(visible, queries, 4)


@pytest.mark.parametrize(
    "error,message,changes",
    [
        (ValueError, r"query_ranges has \[5, 9\].* <= 8", dict(query_ranges=[(5, 9)])),
        (ValueError, r"key_ranges has \[3, 2\]", dict(key_ranges=[(3, 2)])),
        (ValueError, r"key_ranges has shape \(2,\)", dict(key_ranges=(0, 1))),
        (ValueError, r"key_ranges has shape \(2, 2\).*\(1, 2\)", dict(key_ranges=[(0, 1)] * 2)),
        (TypeError, "key_ranges has dtype float64", dict(key_ranges=[(0.0, 1.0)])),
        (TypeError, "causal has dtype int", dict(causal=[2])),
        (ValueError, r"causal has shape \(2,\)", dict(causal=[True, False])),
    ],
)
def test_from_ranges_names_what_is_wrong(error, message, changes):
    given = dict(query_ranges=[(0, 8)], key_ranges=[(0, 8)], queries=8, keys=8)
    with pytest.raises(error, match=message):
        BlockMask.from_ranges(**{**given, **changes})


@pytest.mark.parametrize(
    "error,message,changes",
    [
        (ValueError, "indices has 1, but there are 1 blocks", dict(keys=128)),
        (ValueError, r"indices has shape \(2, 1\).* 4, entries", dict(block_size=64)),
        (ValueError, "block_size is 32", dict(block_size=32)),
        (TypeError, "indices has dtype torch.float32", dict(indices=torch.ones(2, 1))),
        (ValueError, r"counts has shape \(3,\)", dict(counts=torch.ones(3).int())),
        (TypeError, "counts must be of the same library", dict(counts=numpy.ones(2, int))),
    ],
)
def test_from_blocks_names_what_is_wrong(error, message, changes):
    given = dict(indices=torch.tensor([[0], [1]]), queries=256, keys=256)
    with pytest.raises(error, match=message):
        BlockMask.from_blocks(**{**given, **changes})

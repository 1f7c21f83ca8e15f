"""Making and drawing a BlockMask. test_options.py uses them in calls."""

import tracemalloc
from xml.etree import ElementTree

import numpy
import pytest
import torch
from checks import cases

import oneflash
from oneflash import BlockMask, _block_mask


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


@cases("order", ["sorted", "shuffled"])
def test_documents(order):
    ids = torch.randint(5, (2, 700))
    ids = ids.sort().values if order == "sorted" else ids
    assert torch.equal(
        BlockMask.from_documents(ids).to_dense()[:, 0], ids[:, :, None] == ids[:, None]
    )


def test_memory_follows_the_partly_visible_tiles():
    ids = numpy.arange(131072) // 3000
    tracemalloc.start()
    mask = BlockMask.from_documents(ids)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert mask.nbytes < 5e6
    assert peak < 20e6  # the dense mask takes 17 GB
    assert 0.02 < mask.density < 0.03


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

"""Makes views, caches and options for tests."""

import math

import reference
import torch
from checks import BF16, FP16, FP32


def blank(*shape, dtype=FP16):
    """Zeros that take no memory, whatever their shape."""
    return torch.zeros((), dtype=dtype).expand(shape)


def view_of(target, form, x):
    """x's values, laid out another way among NaN."""
    *lead, rows, heads, dim = x.shape

    def nans(*shape):
        return target.randn(*shape, dtype=x.dtype).fill_(torch.nan)

    makers = {
        "fused": lambda: nans(*lead, rows, 3, heads, dim).select(-3, 1),
        "transposed": lambda: nans(*lead, heads, rows, dim).transpose(-2, -3),
        "rows outermost": lambda: nans(rows, *lead, heads, dim).movedim(0, -3),
        "every other": lambda: nans(*lead, rows, heads, 2 * dim)[..., ::2],
        "features outermost": lambda: nans(dim, *lead, rows, heads).movedim(0, -1),
        "misaligned": lambda: nans(x.numel() + 1)[1:].view(x.shape),
        "odd row stride": lambda: nans(*lead, rows, heads, dim + 1)[..., :dim],
        "padded features": lambda: nans(*lead, rows, heads, dim + 8)[..., :dim],
    }
    return makers[form]().copy_(x)


FORMS = [
    "fused",
    "transposed",
    "rows outermost",
    "every other",
    "features outermost",
    "misaligned",
    "odd row stride",
    "padded features",
]


def make_cache(target, lengths, capacity, page=None, kv_heads=2, dim=128, dtype=BF16, room=0):
    """Caches that hold NaN wherever no sequence's keys are, and the options that locate those."""
    options = {}
    shape = (len(lengths), capacity)
    if page:
        columns = -(-capacity // page)
        shape = (len(lengths) * columns + 1, page)
        table = torch.randperm(shape[0])[:-1].view(len(lengths), columns).int()
        for row, length in zip(table, lengths):
            row[-(-(length + room) // page) :] = -1
        options["block_table"] = table.to(target.device)
    caches = [torch.full((*shape, kv_heads, dim), torch.nan, device=target.device) for _ in "kv"]
    for cache in caches:
        for index, length in enumerate(lengths):
            slots = reference.cache_slots(cache, index, 0, length, **options)
            cache[slots] = target.randn(length, kv_heads, dim, dtype=FP32)
    caches = [target.randn(*cache.shape, dtype=dtype).copy_(cache) for cache in caches]
    return (*caches, target.ints(lengths)), options


def new_keys(target, *shape, dtype=BF16):
    return dict(k=target.randn(*shape, dtype=dtype), v=target.randn(*shape, dtype=dtype))


def rotary(target, positions, dim, dtype=BF16):
    angles = torch.rand(positions, dim // 2, device=target.device) * 2 * math.pi
    return dict(rotary_cos=angles.cos().to(dtype), rotary_sin=angles.sin().to(dtype))


def key_lists(target, shape, keys, dtype=torch.int32):
    """With repeats, and a few entries that are no key."""
    return torch.randint(-1 - keys // 16, keys + 1 + keys // 16, shape, device=target.device).to(
        dtype
    )


def latent(target, batch, queries, keys, heads, dim=576, dtype=BF16):
    """Inputs whose values are the first 512 columns of their keys."""
    q, k, _ = target.qkv(batch, queries, keys, heads, 1, dim, dtype=dtype)
    return q, k, k[..., :512]


def make_option(target, name, batch, queries, keys, heads):
    """The keyword arguments that switch one option on."""
    device = target.device
    makers = {
        "softcap": lambda: dict(softcap=3.0),
        "alibi": lambda: dict(alibi_slopes=torch.rand(heads, device=device) * 0.2),
        "batch_alibi": lambda: dict(alibi_slopes=torch.rand(batch, heads, device=device) * 0.2),
        "sinks": lambda: dict(sinks=target.randn(heads, dtype=FP32) + 3),
        "dropout": lambda: dict(dropout=0.2),
        "bias": lambda: dict(bias=target.randn(batch, heads, queries, keys)),
        "mask": lambda: dict(mask=torch.rand(batch, 1, queries, keys, device=device) < 0.6),
        "lse": lambda: dict(through_lse=True),
        "center_keys": lambda: dict(center_keys=True),
        "deterministic": lambda: dict(deterministic=True),
    }
    return makers[name]()


OPTIONS = "softcap alibi batch_alibi sinks dropout bias mask lse center_keys deterministic".split()

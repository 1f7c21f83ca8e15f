"""The shapes that are raced, with the figures recorded for FlashAttention-3 on an H100."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

PASSES = ("forward", "backward")
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp8": "float8_e4m3fn"}

RECORDED_ON = "an H100 SXM at 700 W, with torch 2.11, cuDNN 9.19 and FA3 of 2026-08-15"


class Recorded(NamedTuple):
    """Speeds from one run on RECORDED_ON, in the row's unit."""

    fa3: float
    cudnn: float | None = None


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    batch: int = 1
    keys: int = 4096
    heads: int = 16
    dim: int = 128
    queries: int = 0  # 0: as many as keys
    kv_heads: int = 0  # 0: as many as heads
    value_dim: int = 0  # 0: dim
    dtype: str = "bf16"
    causal: bool = False
    window: int = 0  # the keys that a causal query sees, itself included
    deterministic: bool = False
    lengths: tuple[int, ...] = ()  # of packed sequences or of cached ones, in place of batch x keys
    feature: str = ""  # see workload.py
    decode: bool = False  # one query a sequence over a cache, measured in GB/s
    page: int = 0
    cache_dtype: str = ""
    latent: bool = False  # v is the start of k
    passes: tuple[str, ...] = PASSES
    peers: tuple[str, ...] = ("cudnn", "flash", "fa3")
    recorded: tuple[Recorded, ...] = ()  # for each pass

    def __post_init__(self) -> None:
        defaults: dict[str, Any] = {
            "queries": 1 if self.decode else self.keys,
            "kv_heads": self.heads,
            "value_dim": self.dim,
            "cache_dtype": self.dtype,
        }
        for field, value in defaults.items():
            object.__setattr__(self, field, getattr(self, field) or value)
        if self.lengths:
            object.__setattr__(self, "batch", len(self.lengths))
            object.__setattr__(self, "keys", max(self.lengths))
        if self.decode or self.dtype == "fp8":
            object.__setattr__(self, "passes", ("forward",))

    @property
    def packed(self) -> bool:
        return bool(self.lengths) and not self.decode

    @property
    def input_bytes(self) -> int:
        """Of q, k and v, for a row of one length and type."""
        of_keys = self.keys * self.kv_heads * (self.dim + self.value_dim)
        item_bytes = {"fp32": 4, "fp8": 1}.get(self.dtype, 2)
        return self.batch * (self.queries * self.heads * self.dim + of_keys) * item_bytes


def _mask(causal: bool) -> str:
    return "causal" if causal else "full"


def _both(*figures: float) -> tuple[Recorded, ...]:
    """From FA3's and cuDNN's forward figures, then their backward ones."""
    return Recorded(*figures[:2]), Recorded(*figures[2:])


def _fa3(*figures: float) -> tuple[Recorded, ...]:
    return tuple(map(Recorded, figures))


_GRID = {
    (64, False, 1024): (394, 445, 403, 343),
    (64, False, 4096): (534, 486, 545, 458),
    (64, False, 16384): (591, 496, 590, 484),
    (64, True, 1024): (296, 346, 259, 232),
    (64, True, 4096): (495, 440, 492, 378),
    (64, True, 16384): (577, 480, 596, 451),
    (128, False, 1024): (629, 614, 451, 419),
    (128, False, 4096): (730, 675, 610, 555),
    (128, False, 16384): (763, 688, 670, 601),
    (128, True, 1024): (450, 441, 304, 284),
    (128, True, 4096): (681, 577, 545, 470),
    (128, True, 16384): (756, 634, 660, 582),
    (256, False, 1024): (661, 631, 347, 291),
    (256, False, 4096): (793, 726, 457, 394),
    (256, False, 16384): (830, 751, 494, 375),
    (256, True, 1024): (474, 460, 253, 240),
    (256, True, 4096): (716, 602, 428, 366),
    (256, True, 16384): (815, 652, 497, 414),
}


def _grid() -> Iterator[Row]:
    for (dim, causal, length), figures in _GRID.items():
        name = f"d{dim} {_mask(causal)} {length}"
        shape = (16384 // length, length, 2048 // dim, dim)
        yield Row(name, *shape, causal=causal, recorded=_both(*figures))


def _model() -> Iterator[Row]:
    llm: dict[str, Any] = {"heads": 32, "kv_heads": 8, "causal": True}
    yield Row("language model", 2, 8192, **llm, recorded=_both(741, 635, 599, 530))
    yield Row("diffusion", 1, 4608, 24, recorded=_both(704, 656, 599, 538))
    yield Row("vision d72", 16, 1024, 16, 72, recorded=_both(362, 343, 268, 254))
    yield Row("window", 2, 8192, **llm, window=1024, peers=("fa3",), recorded=_fa3(568, 380))
    yield Row(
        "deterministic", 4, causal=True, deterministic=True, peers=("fa3",), recorded=_fa3(683, 436)
    )
    mixed = (5000, 3100, 2048, 1777, 1200, 900, 650, 512, 400, 300, 210, 150, 100, 37)
    short = tuple(20 + 37 * index % 300 for index in range(256))
    peers = ("flash", "fa3")
    yield Row("packed mixed", **llm, lengths=mixed, peers=peers, recorded=_fa3(601, 428))
    yield Row("packed short", heads=12, dim=64, lengths=short, peers=peers, recorded=_fa3(129, 106))


def _uneven() -> Iterator[Row]:
    yield Row("length 1000 causal", 16, 1000, causal=True)
    yield Row("length 3001", 5, 3001)
    yield Row("28 heads on 4", 2, 4096, 28, kv_heads=4, causal=True)
    yield Row("d96 causal", 4, 4096, 16, 96, causal=True)
    yield Row("d192/128 causal", 4, 4096, 16, 192, value_dim=128, causal=True)
    yield Row("one sequence, 2 heads", 1, 8192, 2)
    yield Row("one sequence, 4 heads, causal", 1, 8192, 4, causal=True)
    yield Row("one sequence, 8 heads on 1", 1, 8192, 8, kv_heads=1, causal=True)


def _fp8() -> Iterator[Row]:
    figures = {(128, False): 997, (128, True): 951, (256, False): 1265, (256, True): 1206}
    for (dim, causal), figure in figures.items():
        options: dict[str, Any] = {"dtype": "fp8", "causal": causal, "peers": ("fa3",)}
        name = f"fp8 d{dim} {_mask(causal)}"
        yield Row(name, 2, 8192, 2048 // dim, dim, **options, recorded=_fa3(figure))


def _wide() -> Iterator[Row]:
    peers = ("efficient",)
    yield Row("fp32 512", 16, 512, 8, 64, dtype="fp32", peers=peers)
    yield Row("fp32 4096 causal", 2, 4096, 16, 64, dtype="fp32", causal=True, peers=peers)
    yield Row("fp32 d128 2048", 2, 2048, 16, 128, dtype="fp32", peers=peers)
    yield Row("d512", 2, 4096, 4, 512, peers=peers)


def _stored() -> Iterator[Row]:
    passes = (*PASSES, "both")
    yield Row("against a stored matrix", 4, causal=True, passes=passes, peers=("stored", "fa3"))


def _options() -> Iterator[Row]:
    yield Row("no option", 4, peers=("flash",))
    for feature in ("dropout", "alibi", "softcap", "sinks"):
        yield Row(f"{feature} (the peer without)", 4, feature=feature, peers=("flash",))


def _masks() -> Iterator[Row]:
    for feature in ("documents", "prefix", "sparse"):
        yield Row(f"{feature} mask", 2, 8192, feature=feature, peers=("flex",))


def _bias() -> Iterator[Row]:
    yield Row("dense bias", 2, 8192, feature="bias", peers=("cudnn", "efficient"))
    passes = ("backward", "both")
    yield Row("learned bias", 2, 8192, feature="learned bias", passes=passes, peers=("efficient",))


_DECODE: dict[str, Any] = {"decode": True, "heads": 32, "kv_heads": 8}


def _decode() -> Iterator[Row]:
    figures = {
        (1, 4096, 0): Recorded(1005, 1389),
        (1, 32768, 0): Recorded(2370, 2706),
        (1, 131072, 0): Recorded(2928, 2998),
        (16, 4096, 0): Recorded(2760, 2990),
        (64, 8192, 0): Recorded(3115, 3140),
        (64, 8192, 16): Recorded(3110),
        (64, 8192, 256): Recorded(3116),
    }
    for (batch, keys, page), figure in figures.items():
        name = f"decode {batch} x {keys}" + (f", pages of {page}" if page else "")
        yield Row(name, batch, keys, **_DECODE, page=page, recorded=(figure,))


def _serving() -> Iterator[Row]:
    yield Row("ragged 100000 + 63 x 500", **_DECODE, lengths=(100000,) + (500,) * 63, page=256)
    yield Row("decode d64", 64, 8192, **_DECODE, dim=64)
    yield Row("decode ungrouped", 16, 8192, 32, decode=True)
    yield Row("decode 64 x 8192, bf16 cache", 64, 8192, **_DECODE)
    yield Row("decode 64 x 8192, fp8 cache", 64, 8192, **_DECODE, cache_dtype="fp8")
    yield Row("latent", 64, 8192, 16, 576, kv_heads=1, value_dim=512, decode=True, latent=True)


def _host() -> Iterator[Row]:
    peers = ("torch", "alias", "fa3")
    yield Row("host time of a tiny call", 1, 16, 2, 64, passes=("forward", "both"), peers=peers)


def _cpu(threads: int, lengths: tuple[int, ...], dims: tuple[int, ...]) -> Iterator[Row]:
    # One head for each thread: torch's backward has no finer parallelism.
    for dtype, dim, causal, length in itertools.product(("fp32", "bf16"), dims, (0, 1), lengths):
        name = f"{dtype} d{dim} {_mask(bool(causal))} {length}"
        shape = (max(4096 // length, 1), length, threads, dim)
        yield Row(name, *shape, dtype=dtype, causal=bool(causal), peers=("torch",))


def _cpu_decode() -> Iterator[Row]:
    for batch, keys in ((1, 8192), (1, 32768), (4, 8192)):
        yield Row(f"decode {batch} x {keys}", batch, keys, **_DECODE, peers=("torch",))


def groups(threads: int) -> dict[str, list[Row]]:
    found = {
        "grid": _grid(),
        "model": _model(),
        "uneven": _uneven(),
        "fp8": _fp8(),
        "wide": _wide(),
        "stored": _stored(),
        "options": _options(),
        "masks": _masks(),
        "bias": _bias(),
        "decode": _decode(),
        "serving": _serving(),
        "host": _host(),
        "small": _cpu(threads, (1024,), (64, 128)),
        "cpu": _cpu(threads, (512, 2048, 8192), (32, 64, 128)),
        "cpu-decode": _cpu_decode(),
    }
    return {name: list(rows) for name, rows in found.items()}


_COUNTS = ("batch", "queries", "keys", "heads", "kv_heads", "dim", "value_dim", "window", "page")
_SWITCHES = ("causal", "deterministic", "decode")


def parse_shape(text: str, peers: tuple[str, ...]) -> Row:
    """A row from text such as "batch=2,keys=8192,heads=32,kv_heads=8,dim=128,dtype=fp16,causal"."""
    fields: dict[str, Any] = {}
    for item in text.split(","):
        name, _, value = item.strip().partition("=")
        is_count = name in _COUNTS and value.isdecimal() and 0 < int(value) < 2**31
        if is_count or (name == "dtype" and value in DTYPES):
            fields[name] = int(value) if is_count else value
        elif name in _SWITCHES and not value:
            fields[name] = True
        else:
            raise ValueError(
                f"--shape has {item!r}, but takes NAME=COUNT for {', '.join(_COUNTS)}; "
                f"dtype={'|'.join(DTYPES)}; and the words {', '.join(_SWITCHES)}"
            )
    if "window" in fields:
        fields["causal"] = True
    if "page" in fields:
        fields["decode"] = True
    row = Row(text, **fields, peers=peers)
    if row.heads % row.kv_heads:
        raise ValueError(f"--shape has kv_heads={row.kv_heads}, but that must divide {row.heads}")
    return row

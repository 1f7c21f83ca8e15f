"""What a row is, and the fixed groups of rows."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

PASSES = ("forward", "backward")
FORWARD = ("forward",)
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp8": "float8_e4m3fn"}
FUSED_PEERS = ("cudnn", "flash", "efficient", "fa3", "fa4")
_GRID_LENGTHS = (1024, 4096, 16384)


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
    query_lengths: tuple[int, ...] = ()  # of packed queries over a cache
    feature: str = ""  # see workload.py
    decode: bool = False  # over a cache, by default with one query a sequence
    page: int = 0
    cache_dtype: str = ""
    latent: bool = False  # v is the start of k
    by_qv: bool = False  # and the call has that part of q as qv
    listed: int = 0  # keys that each query has chosen, at random among those that it sees
    through_flex: bool = False  # oneflash is called by its flex_attention
    passes: tuple[str, ...] = PASSES
    peers: tuple[str, ...] = ("cudnn", "flash", "fa3", "fa4")
    graphed: bool = False  # replayed from a CUDA graph, as a row over a cache always is
    busy_multiprocessors: int = 0  # held by another kernel meanwhile
    family: str = ""  # of the sweep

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
        if self.query_lengths:
            object.__setattr__(self, "queries", max(self.query_lengths))
        if self.decode or self.dtype == "fp8":
            object.__setattr__(self, "passes", FORWARD)

    @property
    def packed(self) -> bool:
        return bool(self.lengths) and not self.decode

    @property
    def serving(self) -> bool:
        """Whether the keys come from a cache, which a model finds in memory and not in L2."""
        return self.decode or (self.passes == FORWARD and self.causal and self.queries < self.keys)

    @property
    def input_bytes(self) -> int:
        """Of q, k and v, for a row of one length and type."""
        of_keys = self.keys * self.kv_heads * (self.dim + self.value_dim)
        item_bytes = {"fp32": 4, "fp8": 1}.get(self.dtype, 2)
        return self.batch * (self.queries * self.heads * self.dim + of_keys) * item_bytes


def _mask(causal: bool) -> str:
    return "causal" if causal else "full"


def _grid() -> Iterator[Row]:
    for dim, causal, length in itertools.product((64, 128, 256), (False, True), _GRID_LENGTHS):
        name = f"d{dim} {_mask(causal)} {length}"
        yield Row(name, 16384 // length, length, 2048 // dim, dim, causal=causal)


def _model() -> Iterator[Row]:
    llm: dict[str, Any] = {"heads": 32, "kv_heads": 8, "causal": True}
    yield Row("language model", 2, 8192, **llm)
    yield Row("diffusion", 1, 4608, 24)
    yield Row("vision d72", 16, 1024, 16, 72)
    yield Row("window", 2, 8192, **llm, window=1024, peers=("flash", "fa3", "fa4"))
    yield Row("deterministic", 4, causal=True, deterministic=True, peers=("fa3", "fa4"))
    mixed = (5000, 3100, 2048, 1777, 1200, 900, 650, 512, 400, 300, 210, 150, 100, 37)
    short = tuple(20 + 37 * index % 300 for index in range(256))
    yield Row("packed mixed", **llm, lengths=mixed, peers=("flash", "fa3", "fa4"))
    yield Row("packed short", heads=12, dim=64, lengths=short, peers=("flash", "fa3", "fa4"))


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
    for dim, causal in itertools.product((128, 256), (False, True)):
        name = f"fp8 d{dim} {_mask(causal)}"
        yield Row(name, 2, 8192, 2048 // dim, dim, dtype="fp8", causal=causal, peers=("fa3", "fa4"))


def _wide() -> Iterator[Row]:
    peers = ("efficient",)
    yield Row("fp32 512", 16, 512, 8, 64, dtype="fp32", peers=peers)
    yield Row("fp32 4096 causal", 2, 4096, 16, 64, dtype="fp32", causal=True, peers=peers)
    yield Row("fp32 d128 2048", 2, 2048, 16, 128, dtype="fp32", peers=peers)
    yield Row("d512", 2, 4096, 4, 512, peers=peers)


def _latent() -> Iterator[Row]:
    yield Row("d512, 8 heads", 1, 8192, 8, 512, peers=("efficient",))
    yield Row("d512, 16 heads on 2, causal", 1, 8192, 16, 512, kv_heads=2, causal=True, peers=())
    mla: dict[str, Any] = {"dim": 576, "value_dim": 512, "kv_heads": 1, "latent": True, "peers": ()}
    for heads, queries in ((16, 1), (128, 1), (128, 2)):
        name = f"latent decode, {heads} heads x {queries}"
        yield Row(name, 64, 8192, heads, queries=queries, causal=True, decode=True, page=64, **mla)
    yield Row("latent prefill", 1, 4096, 64, causal=True, **mla)
    for heads in (64, 128):
        for by_qv in (False, True):
            name = f"top 2048 of 32k, {heads} heads{', qv' * by_qv}"
            yield Row(name, 1, 32768, heads, queries=4096, listed=2048, by_qv=by_qv, **mla)
    for listed in (2048, 0):
        name = f"{'top 2048' if listed else 'all'} of 64k, 48 heads on 4"
        yield Row(
            name, 1, 65536, 48, kv_heads=4, queries=4096, causal=True, listed=listed, peers=()
        )


def _flex() -> Iterator[Row]:
    features = "documents", "global window", "prefix", "neighbourhood", "softcap", "distances"
    for dim, feature in itertools.product((64, 128), features):
        yield Row(
            f"d{dim} {feature}",
            2,
            8192,
            2048 // dim,
            dim,
            feature=feature,
            through_flex=True,
            peers=("flex",),
        )


def _stored() -> Iterator[Row]:
    passes = (*PASSES, "both")
    yield Row("against a stored matrix", 4, causal=True, passes=passes, peers=("stored", "fa3"))


def _options() -> Iterator[Row]:
    for feature in ("", "dropout", "alibi", "softcap", "sinks"):
        yield Row(feature or "no option", 4, feature=feature, peers=(*FUSED_PEERS, "flex"))


def _masks() -> Iterator[Row]:
    for feature in ("documents", "prefix", "sparse"):
        yield Row(f"{feature} mask", 2, 8192, feature=feature, peers=("flex",))


def _bias() -> Iterator[Row]:
    yield Row("dense bias", 2, 8192, feature="bias", peers=("cudnn", "efficient"))
    passes = ("backward", "both")
    yield Row("learned bias", 2, 8192, feature="learned bias", passes=passes, peers=("efficient",))


_DECODE: dict[str, Any] = {"decode": True, "heads": 32, "kv_heads": 8}


def _decode() -> Iterator[Row]:
    for batch, keys in ((1, 4096), (1, 32768), (1, 131072), (16, 4096), (64, 8192)):
        yield Row(f"decode {batch} x {keys}", batch, keys, **_DECODE)
    for page in (16, 256):
        yield Row(f"decode 64 x 8192, pages of {page}", 64, 8192, **_DECODE, page=page)


def _serving() -> Iterator[Row]:
    yield Row("ragged 100000 + 63 x 500", **_DECODE, lengths=(100000,) + (500,) * 63, page=256)
    yield Row("decode d64", 64, 8192, **_DECODE, dim=64)
    yield Row("decode ungrouped", 16, 8192, 32, decode=True)
    yield Row("decode 64 x 8192, bf16 cache", 64, 8192, **_DECODE)
    yield Row("decode 64 x 8192, fp8 cache", 64, 8192, **_DECODE, cache_dtype="fp8")
    yield Row("latent", 64, 8192, 16, 576, kv_heads=1, value_dim=512, decode=True, latent=True)


def _chip() -> Iterator[Row]:
    """Small enough for 4 GB, and in a type that the peers take on any chip."""
    usual: dict[str, Any] = {"dtype": "fp16", "peers": FUSED_PEERS}
    for dim, causal in itertools.product((64, 128, 256), (False, True)):
        yield Row(f"d{dim} {_mask(causal)} 2048", 2, 2048, 1024 // dim, dim, causal=causal, **usual)
    for dtype in ("bf16", "fp32"):
        yield Row(f"{dtype} causal", 2, 2048, 8, dtype=dtype, causal=True, peers=FUSED_PEERS)
    yield Row("encoder 197", 32, 197, 12, 64, **usual)
    llm: dict[str, Any] = {**usual, "heads": 32, "kv_heads": 8}
    yield Row("packed", lengths=(2000, 900, 512, 300, 150, 37), causal=True, **llm)
    yield Row("128 queries on 8k keys", 1, 8192, queries=128, causal=True, passes=FORWARD, **llm)
    for batch, keys in ((1, 4096), (1, 32768), (8, 4096)):
        yield Row(f"decode {batch} x {keys}", batch, keys, decode=True, **llm)
    yield Row("decode 8 x 4096, pages of 256", 8, 4096, decode=True, page=256, **llm)


def _hard_serving() -> Iterator[Row]:
    llm: dict[str, Any] = {"heads": 32, "kv_heads": 8, "causal": True, "passes": FORWARD}
    yield Row("17 queries on 32k keys", 1, 32768, **llm, queries=17)
    yield Row("128 queries on 32k keys", 1, 32768, **llm, queries=128)
    wider: dict[str, Any] = {**llm, "heads": 64}
    yield Row("16 x 16 queries on 8k keys, 64 heads", 16, 8192, **wider, queries=16)
    yield Row("decode, 71 heads on 1", 8, 8192, 71, 64, kv_heads=1, decode=True)
    yield Row("256 queries on 32k keys, d64", 2, 32768, 8, 64, queries=256, passes=FORWARD)
    for name, tokens, context, decodes, keys in (
        ("2048 tokens beside 63 decodes on 4k", 2048, 2048, 63, 4096),
        ("512 tokens on 16k beside 63 decodes on 2k", 512, 16384, 63, 2048),
        ("512 tokens beside 7 decodes on 32k", 512, 512, 7, 32768),
    ):
        queries, lengths = (tokens,) + (1,) * decodes, (context,) + (keys,) * decodes
        yield Row(name, **llm, decode=True, page=16, lengths=lengths, query_lengths=queries)
    yield Row("decode with a padding mask", 1, 16384, **_DECODE, feature="padding")
    for page in (1, 16):
        name = f"2048 queries on 8k keys, pages of {page}"
        yield Row(name, 2, 8192, **llm, queries=2048, decode=True, page=page)


def _hard_short() -> Iterator[Row]:
    yield Row("4096 windows of 49", 4096, 49, 3, 32, passes=("forward", "both"))
    yield Row("4096 windows of 49, bias", 4096, 49, 3, 32, feature="bias", passes=FORWARD)
    yield Row("1024 windows of 64", 1024, 64, 8, 64, passes=FORWARD)
    yield Row("8192 sequences of 16", 8192, 16, 8, 64, passes=("both",))
    yield Row("BERT, padding as a bias", 32, 512, 12, 64, feature="padding bias", passes=FORWARD)


def _hard_conditions() -> Iterator[Row]:
    for feature in ("falling scores", "wide scores"):
        yield Row(f"causal 4096, {feature}", 4, causal=True, feature=feature, passes=FORWARD)
    yield Row("full 4096, 16 multiprocessors busy", 4, busy_multiprocessors=16, passes=FORWARD)


def _hard() -> Iterator[Row]:
    for row in itertools.chain(_hard_serving(), _hard_short(), _hard_conditions()):
        yield dataclasses.replace(row, peers=FUSED_PEERS, graphed=True)


def _host() -> Iterator[Row]:
    options: dict[str, Any] = {
        "passes": ("forward", "both"),
        "peers": ("torch", "alias", "sdpa", "fa3"),
    }
    yield Row("host time of a tiny call", 1, 16, 2, 64, **options)
    yield Row("host time, causal 512", 1, 512, 8, 64, causal=True, **options)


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
        "latent": _latent(),
        "flex": _flex(),
        "stored": _stored(),
        "options": _options(),
        "masks": _masks(),
        "bias": _bias(),
        "decode": _decode(),
        "serving": _serving(),
        "hard": _hard(),
        "chip": _chip(),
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

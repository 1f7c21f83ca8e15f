"""Random rows, drawn from the shapes that models call."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from random import Random
from typing import Any

from oneflash._bench.rows import FORWARD, FUSED_PEERS, Row

# (heads, key heads, dim) of Llama, Qwen, Mistral, Gemma, Phi, SmolLM, GPT-2 and their shards.
_LANGUAGE = (
    *((32, 8, 128), (64, 8, 128), (32, 32, 128), (40, 8, 128), (28, 4, 128), (32, 4, 128)),
    *((24, 8, 128), (16, 8, 128), (16, 2, 128), (12, 2, 128), (8, 1, 128), (32, 32, 96)),
    *((32, 8, 64), (14, 2, 64), (9, 3, 64), (12, 12, 64), (64, 8, 64)),
    *((16, 2, 256), (8, 4, 256), (4, 1, 256)),
)
# (heads, dim)
_ENCODERS = ((12, 32), (6, 64), (12, 64), (16, 64), (20, 64), (16, 72), (16, 80))
_DIFFUSION = ((8, 40), (10, 64), (24, 64), (8, 80), (24, 128), (40, 128))
_SWIN = ((3, 32), (4, 32), (6, 32), (12, 32), (24, 32), (8, 16))
_VIDEO = ((8, 40), (5, 64), (8, 64), (16, 72))


def _log_uniform(random: Random, least: int, most: int) -> int:
    return round(math.exp(random.uniform(math.log(least), math.log(most))))


def _length(random: Random, least: int, most: int) -> int:
    """A power of two, half of the time."""
    length = _log_uniform(random, least, most)
    return 1 << round(math.log2(length)) if random.random() < 0.5 else length


def _batch(random: Random, length: int) -> int:
    return max(_log_uniform(random, 4096, 32768) // length, 1)


def _language_heads(random: Random) -> dict[str, Any]:
    return dict(zip(("heads", "kv_heads", "dim"), random.choice(_LANGUAGE)))


def _language(random: Random) -> Row:
    length = _length(random, 256, 16384)
    return Row("", _batch(random, length), length, **_language_heads(random), causal=True)


def _packed(random: Random) -> Row:
    tokens, median = _log_uniform(random, 4096, 32768), _log_uniform(random, 128, 2048)
    lengths: list[int] = []
    while sum(lengths) < tokens:
        length = math.ceil(random.lognormvariate(math.log(median), 1.0))
        lengths.append(min(length, tokens - sum(lengths), 16384))
    return Row("", **_language_heads(random), causal=True, lengths=tuple(lengths))


def _window(random: Random) -> Row:
    length, window = _length(random, 2048, 16384), random.choice((128, 256, 512, 1024))
    heads = _language_heads(random)
    return Row("", _batch(random, length), length, **heads, causal=True, window=window)


def _prefill(random: Random) -> Row:
    batch, keys = random.choice((1, 1, 2, 4)), _log_uniform(random, 4096, 65536)
    queries, heads = _log_uniform(random, 16, 2048), _language_heads(random)
    return Row("", batch, keys, **heads, queries=queries, causal=True, passes=FORWARD)


def _encoder(random: Random) -> Row:
    length = _log_uniform(random, 49, 1500)
    return Row("", _batch(random, length), length, *random.choice(_ENCODERS))


def _diffusion(random: Random) -> Row:
    length = _log_uniform(random, 1024, 20000)
    return Row("", random.choice((1, 2)), length, *random.choice(_DIFFUSION))


def _cross(random: Random) -> Row:
    keys = random.choice((77, 226, 512))
    return dataclasses.replace(_diffusion(random), keys=keys)


def _mixed(random: Random) -> Row:
    """A serving engine's step: decodes, perhaps speculative, beside chunks of prefill."""
    context = _log_uniform(random, 512, 16384)

    def cached() -> int:
        return min(math.ceil(random.lognormvariate(math.log(context), 0.7)), 65536)

    heads = _language_heads(random)
    most = min(2**28 // (context * heads["kv_heads"] * heads["dim"]), 128)  # about 1 GB of cache
    decodes, drafted = _log_uniform(random, 2, max(most, 4)), random.choice((1, 1, 1, 2, 4, 8))
    sequences = [(drafted, drafted + cached()) for _ in range(decodes)]
    for _ in range(random.choice((0, 1, 1, 2, 3))):
        chunk = _length(random, 32, 2048)
        sequences.append((chunk, chunk + random.choice((0, cached()))))
    random.shuffle(sequences)
    queries, lengths = zip(*sequences)
    page = random.choice((1, 16, 16, 32, 64, 256))
    return Row(
        "", **heads, causal=True, decode=True, page=page, lengths=lengths, query_lengths=queries
    )


def _masks(random: Random) -> Row:
    feature = random.choice(("padding", "padding bias", "bias", "causal padding", "decode"))
    if feature == "decode":
        batch, keys = random.choice((1, 2, 4, 8, 16)), _log_uniform(random, 1024, 16384)
        feature = random.choice(("padding", "padding bias"))
        return Row("", batch, keys, **_language_heads(random), decode=True, feature=feature)
    if feature == "causal padding":
        length = _length(random, 256, 4096)
        return Row("", _batch(random, length), length, **_language_heads(random), feature=feature)
    length = _length(random, 128, 2048)
    return Row("", _batch(random, length), length, *random.choice(_ENCODERS), feature=feature)


def _short(random: Random) -> Row:
    """Swin's windows, half with their position bias, and video models' attention over frames."""
    if random.random() < 0.5:
        length, heads = random.choice((49, 49, 64, 144)), random.choice(_SWIN)
        feature = random.choice(("", "bias"))
    else:
        length, heads, feature = _length(random, 8, 128), random.choice(_VIDEO), ""
    return Row("", _log_uniform(random, 32768, 262144) // length, length, *heads, feature=feature)


# Each family, and how many of every 20 draws are its.
FAMILIES: dict[str, tuple[Callable[[Random], Row], int]] = {
    "language": (_language, 3),
    "packed": (_packed, 2),
    "window": (_window, 2),
    "prefill": (_prefill, 2),
    "encoder": (_encoder, 2),
    "diffusion": (_diffusion, 2),
    "cross": (_cross, 1),
    "mixed": (_mixed, 2),
    "masks": (_masks, 2),
    "short": (_short, 2),
}
# Elsewhere torch's efficient kernel is far behind its FA2, and would only prolong the sweep.
_SHORT_OR_MASKED = ("encoder", "cross", "masks", "short")
_PEERS_WHEN_LONG = tuple(peer for peer in FUSED_PEERS if peer != "efficient")
_ROTA = [name for turn in range(3) for name, (_, share) in FAMILIES.items() if turn < share]


def _describe(row: Row) -> str:
    words = [f"h{row.heads}/{row.kv_heads} d{row.dim} b{row.batch}"]
    if row.query_lengths:
        words.append(f"q{sum(row.query_lengths)} (most {row.queries}) k{sum(row.lengths)}")
        words.append(f"p{row.page}")
    elif row.lengths:
        words.append(f"{sum(row.lengths)} tokens (most {row.keys})")
    else:
        words.append(f"q{row.queries} k{row.keys}")
    return " ".join(filter(None, [*words, f"w{row.window}" if row.window else "", row.feature]))


def draw(seed: int, draws: int) -> list[Row]:
    """A row depends only on the seed and its number, so a shorter sweep starts a longer one."""
    rows = []
    for number in range(draws):
        family = _ROTA[number % len(_ROTA)]
        row = FAMILIES[family][0](Random(f"{seed} {number}"))
        row = dataclasses.replace(
            row,
            name=f"#{number:03} {family} {_describe(row)}",
            family=family,
            passes=FORWARD if row.passes == FORWARD else ("forward", "both"),
            peers=FUSED_PEERS if family in _SHORT_OR_MASKED else _PEERS_WHEN_LONG,
            graphed=True,
        )
        rows.append(row)
    return rows

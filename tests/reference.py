"""Attention as its documentation states it, in float64. It shares no code with oneflash.

The functions mirror oneflash's signatures and return (out, lse). `plain=dtype` instead rounds every
intermediate tensor to that type, as ordinary low-precision code does. `largest` puts each row's
largest score in the place of lse.
"""

import math

import torch


def _rounded(x, dtype):
    return x.double() if dtype is None else x.to(dtype).float()


def visibility(queries, keys, device, causal=False, window=None, chunk=None, top_left=False):
    """(queries, keys) of bool, and the signed distance from each query to each key."""
    position = torch.arange(queries, device=device)[:, None] + (0 if top_left else keys - queries)
    key = torch.arange(keys, device=device)[None, :]
    distance = key - position
    left, right = (-1 if bound is None else bound for bound in window or (-1, -1))
    if causal:
        right = 0
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
    if left >= 0:
        visible &= distance >= -left
    if right >= 0:
        visible &= distance <= right
    if chunk:
        visible &= key // chunk == position // chunk
    return visible, distance


def _whole_sequences(
    q,
    k,
    v,
    *,
    scale=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    dropout=0.0,
    keep=None,
    bias=None,
    mask=None,
    indices=None,
    qv=None,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    plain=None,
    largest=False,
    **positional,
):
    batch, queries, heads, dim = q.shape
    keys, kv_heads = k.shape[1:3]
    is_fp8 = q.dtype.itemsize == 1

    def step(x):
        return _rounded(x, plain)

    def heads_first(x, descale):
        x = step(x).transpose(1, 2)
        x = x.repeat_interleave(heads // x.shape[1], 1)
        if descale is not None:
            x = step(x * descale.repeat_interleave(heads // kv_heads, 1)[:, :, None, None])
        return x

    q, k, v = heads_first(q, q_descale), heads_first(k, k_descale), heads_first(v, v_descale)
    if scale is None:
        scale = (dim + (0 if qv is None else v.shape[-1])) ** -0.5
    scores = step(q @ step(k * scale).mT)
    if qv is not None:
        scores = step(scores + step(heads_first(qv, q_descale) @ step(v * scale).mT))
    if softcap:
        scores = step(softcap * step(torch.tanh(step(scores / softcap))))
    visible, distance = visibility(queries, keys, q.device, **positional)
    if alibi_slopes is not None:
        scores = step(scores - alibi_slopes[..., None, None].to(scores.dtype) * distance.abs())
    if bias is not None:
        scores = step(scores + bias[..., :queries, :keys])
    if mask is not None:
        visible = visible & mask[..., :queries, :keys]
    if indices is not None:  # a key that is listed n times has n times its weight
        lists = indices[:, :, None] if indices.ndim == 3 else indices
        lists = lists.where((lists >= 0) & (lists < keys), keys).long().transpose(1, 2)
        times = scores.new_zeros(*lists.shape[:3], keys + 1)
        times.scatter_add_(-1, lists, torch.ones_like(lists, dtype=times.dtype))
        times = times[..., :keys].repeat_interleave(heads // times.shape[1], 1)
        visible = visible & (times > 0)
        scores = scores if largest else scores + times.clamp(min=1).log()
    scores = scores.masked_fill(~visible, -math.inf)

    # A last column holds the sink. In an empty row it holds 0, which keeps gradients finite.
    last = scores.new_full((batch, heads, queries, 1), -math.inf)
    if sinks is not None:
        last = sinks.to(scores.dtype)[:, None, None].expand_as(last)
    empty = (scores == -math.inf).all(-1, keepdim=True) & (last == -math.inf)
    logits = torch.cat([scores, last.masked_fill(empty, 0)], -1)
    lse = logits.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    if largest:
        lse = torch.cat([scores, torch.full_like(last, -math.inf)], -1).amax(-1)
    weights = step(logits.softmax(-1))[..., :keys]
    if plain is not None and is_fp8:
        weights = weights.to(torch.float8_e4m3fn).float()
    if keep is not None:
        weights = weights * keep[..., :queries, :keys]
        v = step(v / (1 - dropout))
    return step(weights @ v).transpose(1, 2), lse


def _options_of(index, options):
    """The options of one sequence of a batch."""
    ranks = dict(alibi_slopes=2, keep=4, bias=4, mask=4, q_descale=2, k_descale=2, v_descale=2)
    return {
        name: value[index : index + 1]
        if value is not None and getattr(value, "ndim", -1) == ranks.get(name) and len(value) > 1
        else value
        for name, value in options.items()
    }


def _cut(x, spans):
    """The rows of x as gap, span, gap, ..., gap. One split is far cheaper than many slices."""
    edges = [edge for start, length in spans for edge in (start, start + length)]
    return x.split([end - start for start, end in zip([0, *edges], [*edges, len(x)])])


def _one_by_one(q, query_spans, keys_of, value_dim, qv=None, indices=None, **options):
    """q is (tokens, heads, dim); a span is (start, length); keys_of(i) gives a sequence's k, v."""
    dtype = torch.float64 if options.get("plain") is None else torch.float32
    like = dict(dtype=dtype, device=q.device)
    outs = list(_cut(torch.zeros(*q.shape[:2], value_dim, **like), query_spans))
    lses = list(_cut(torch.full(q.shape[:2], -math.inf, **like), query_spans))
    qvs = None if qv is None else _cut(qv, query_spans)[1::2]
    lists = None if indices is None else _cut(indices, query_spans)[1::2]
    for index, queries in enumerate(_cut(q, query_spans)[1::2]):
        k, v = keys_of(index)
        own = dict(_options_of(index, options), qv=qvs and qvs[index][None])
        own["indices"] = lists and lists[index][None]
        out, lse = _whole_sequences(queries[None], k[None], v[None], **own)
        outs[2 * index + 1], lses[2 * index + 1] = out[0], lse[0].T
    return torch.cat(outs), torch.cat(lses).T


def spans_of(x, cu_seqlens=None, seqused=None):
    """Each sequence's (start, length) among the rows of x, with a batch axis flattened away."""
    if cu_seqlens is None:
        offsets = [index * x.shape[1] for index in range(len(x) + 1)]
    else:
        offsets = cu_seqlens.tolist()
    lengths = [end - start for start, end in zip(offsets, offsets[1:])]
    return list(zip(offsets, lengths if seqused is None else seqused.tolist()))


def _flat(x):
    return x if x is None or x.ndim == 3 else x.flatten(0, 1)


def _with_flat_indices(q, options):
    if options.get("indices") is None or q.ndim == 3:
        return options
    return {**options, "indices": options["indices"].flatten(0, 1)}


def _shaped_like(q, out, lse):
    if q.ndim == 3:
        return out, lse
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def varlen_attention(
    q, k, v, cu_seqlens_q, cu_seqlens_k=None, *, seqused_q=None, seqused_k=None, qv=None, **options
):
    key_spans = spans_of(k, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k, seqused_k)
    keys_of = list(zip(*(_cut(_flat(x), key_spans)[1::2] for x in (k, v)))).__getitem__
    query_spans = spans_of(q, cu_seqlens_q, seqused_q)
    options = _with_flat_indices(q, options)
    results = _one_by_one(_flat(q), query_spans, keys_of, v.shape[-1], _flat(qv), **options)
    return _shaped_like(q, *results)


def attention(q, k, v, *, seqused_q=None, seqused_k=None, **options):
    if seqused_q is None and seqused_k is None:
        return _whole_sequences(q, k, v, **options)
    return varlen_attention(q, k, v, None, seqused_q=seqused_q, seqused_k=seqused_k, **options)


def rotate(x, cos, sin, positions, interleaved):
    """x is (rows, heads, dim). Each pair of features is a complex number that turns."""
    x = x.double().clone()
    half = cos.shape[1]
    turn = torch.complex(cos[positions].double(), sin[positions].double())[:, None]
    real, imaginary = slice(0, half), slice(half, 2 * half)
    if interleaved:
        real, imaginary = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    turned = torch.complex(x[..., real], x[..., imaginary]) * turn
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def cache_slots(cache, index, begin, end, block_table=None, cache_batch_idx=None):
    """Where rows `begin` to `end` of a sequence lie in a cache, as an index."""
    rows = torch.arange(begin, end, device=cache.device)
    entry = index if cache_batch_idx is None else int(cache_batch_idx[index])
    if block_table is None:
        return entry, rows
    return block_table[entry, rows // cache.shape[1]].long(), rows % cache.shape[1]


def cache_attention(
    q,
    k_cache,
    v_cache,
    cache_seqlens,
    *,
    k=None,
    v=None,
    block_table=None,
    cache_batch_idx=None,
    cache_leftpad=None,
    cu_seqlens_q=None,
    cu_seqlens_k_new=None,
    seqused_q=None,
    rotary_cos=None,
    rotary_sin=None,
    rotary_interleaved=False,
    rotary_seqlens=None,
    round_rotated_queries=False,
    qv=None,
    **options,
):
    """Updates the caches, which must not be float8, in place."""
    query_spans = spans_of(q, cu_seqlens_q, seqused_q)
    whole = [k_cache.shape[1]] * len(query_spans)
    filled = whole if cache_seqlens is None else cache_seqlens.tolist()
    ends = list(filled)
    queries = _flat(q)
    if rotary_cos is not None:
        queries = queries.double().clone()

    def slots(index, begin, end):
        return cache_slots(k_cache, index, begin, end, block_table, cache_batch_idx)

    for index, span in enumerate([] if k is None else spans_of(k, cu_seqlens_k_new)):
        ends[index] += span[1]
        new_k, new_v = (_flat(x).narrow(0, *span).double() for x in (k, v))
        if rotary_cos is not None:
            first = filled[index] if rotary_seqlens is None else int(rotary_seqlens[index])
            advance = options.get("causal") or options.get("window") is not None
            own = queries.narrow(0, *query_spans[index])
            for x, step in ((new_k, 1), (own, int(advance))):
                positions = first + step * torch.arange(len(x), device=q.device)
                x.copy_(rotate(x, rotary_cos, rotary_sin, positions, rotary_interleaved))
        k_cache[slots(index, filled[index], ends[index])] = new_k.to(k_cache.dtype)
        v_cache[slots(index, filled[index], ends[index])] = new_v.to(v_cache.dtype)
    if round_rotated_queries:
        queries = queries.to(q.dtype)

    def keys_of(index):
        used = slots(index, 0 if cache_leftpad is None else int(cache_leftpad[index]), ends[index])
        return k_cache[used], v_cache[used]

    options = _with_flat_indices(q, options)
    results = _one_by_one(queries, query_spans, keys_of, v_cache.shape[-1], _flat(qv), **options)
    return _shaped_like(q, *results)

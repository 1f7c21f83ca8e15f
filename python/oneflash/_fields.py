"""The fields of the structs in include/oneflash.h, in order.

Packing, the scalar options, the operators' schemas, the shapes of results, which inputs have a
gradient, and how a call is sharded or mapped all follow from these tables. A field that the header
appends is one more row of APPENDED.
"""

from __future__ import annotations

import collections
import struct
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from oneflash._errors import wrong

Shape = tuple[int, ...]
# From the call's arrays and whether heads come before rows: a shape, and a dtype or its name.
Rule = Callable[[Mapping[str, Any], bool], tuple[Shape, Any]]

MAX_RANK = 4
TENSOR = f"Qii{2 * MAX_RANK}q"  # oneflash_tensor: data, dtype, rank, shape, stride


class Field(NamedTuple):
    name: str
    code: str  # its C type, as the struct module writes it
    schema: str = ""  # its type among the operators' arguments, if it is one
    rule: Rule | None = None  # describes it, if the binding may allocate it
    backward_only: bool = False  # as an argument
    follows_layout: bool = False  # layout="bhsd" swaps its middle axes
    broadcasts: bool = False  # leading axes of extent 1 may be left out
    axes: str = ""  # what they mean, for vmap and sharding: see _axes.py


def _tensors(names: str, **traits: Any) -> list[Field]:
    return [Field(name, TENSOR, "Tensor?", **traits) for name in names.split()]


def _result(name: str, rule: Rule, **traits: Any) -> Field:
    return Field(name, TENSOR, rule=rule, **traits)


def _like(name: str, dtype: str | None = None) -> Rule:
    return lambda arrays, _: (tuple(arrays[name].shape), dtype or arrays[name].dtype)


def _out(arrays: Mapping[str, Any], heads_first: bool) -> tuple[Shape, Any]:
    q, v = arrays["q"], arrays["v"]
    if not v.shape:
        raise wrong(ValueError, "v", "has shape (), but must have 3 or 4 axes")
    is_fp8 = q.dtype.itemsize == 1 and "float8" in str(q.dtype)
    return (*tuple(q.shape)[:-1], v.shape[-1]), "bfloat16" if is_fp8 else q.dtype


def _lse(arrays: Mapping[str, Any], heads_first: bool) -> tuple[Shape, Any]:
    shape = tuple(arrays["q"].shape)[:-1]
    if len(shape) >= 2 and not heads_first:
        shape = (*shape[:-2], shape[-1], shape[-2])
    return shape, "float32"


_QUERIES: dict[str, Any] = {"follows_layout": True, "axes": "b.h."}
_KEYS: dict[str, Any] = {"follows_layout": True, "axes": "b.g."}
_HEAD = [Field("struct_size", "I"), Field("flags", "I", "int"), Field("device", "Qq")]

# Saved torch.export programs rely on the order that these give the operators' arguments.
FIRST_RELEASE = [
    *_HEAD,
    Field("workspace", "Q"),
    Field("workspace_bytes", "Q"),
    Field("backend", "i"),
    Field("num_splits", "i", "int"),
    Field("scale", "d", "float"),
    Field("window_left", "q", "SymInt"),
    Field("window_right", "q", "SymInt"),
    Field("chunk", "q", "SymInt"),
    Field("softcap", "d", "float"),
    Field("dropout", "d", "float"),
    *_tensors("q", **_QUERIES),
    *_tensors("k v", **_KEYS),
    *_tensors("out", rule=_out, backward_only=True, **_QUERIES),
    *_tensors("lse", rule=_lse, backward_only=True, axes="bh."),
    *_tensors("dout", rule=_out, backward_only=True, **_QUERIES),
    _result("dq", _like("q"), **_QUERIES),
    _result("dk", _like("k"), **_KEYS),
    _result("dv", _like("v"), **_KEYS),
    *_tensors("dlse", rule=_lse, backward_only=True, axes="bh."),
    _result("delta", _like("lse"), axes="bh."),
    _result("dsinks", _like("sinks", "float32"), axes="h"),
    _result("dbias", _like("bias"), broadcasts=True, axes="BH.."),
    *_tensors("cu_seqlens_q cu_seqlens_k", axes="s"),
    *_tensors("seqused_q seqused_k", axes="b"),
    *_tensors("alibi_slopes", axes="Bh"),
    *_tensors("sinks", axes="h"),
    *_tensors("rng_state"),
    *_tensors("bias mask", broadcasts=True, axes="BH.."),
    *_tensors("mask_tiles", axes="BH.."),
    *_tensors("mask_bits", axes="..."),
    *_tensors("block_table", axes="s."),
    *_tensors("cache_batch_idx", axes="s"),
    *_tensors("cache_leftpad", axes="b"),
    *_tensors("k_new v_new", **_KEYS),
    *_tensors("cu_seqlens_k_new", axes="s"),
    *_tensors("rotary_cos rotary_sin", axes=".."),
    *_tensors("rotary_seqlens", axes="b"),
    *_tensors("qv", **_QUERIES),
    *_tensors("q_descale k_descale v_descale", axes="BG"),
]
# Scalars and tensors in any order. As arguments they come last, and default to zero or None.
APPENDED = [
    Field("user", "Q"),
    Field("allocate_workspace", "Q"),
    Field("report_plan", "Q"),
    Field("is_interrupted", "Q"),
    *_tensors("indices", axes="b.G."),
    *_tensors("mask_query_lists mask_key_lists", axes="BH.."),
    *_tensors("mask_entries", axes=".."),
]


class Layout:
    """Where a struct's fields lie."""

    def __init__(self, fields: Iterable[Field]) -> None:
        self.fields = {field.name: field for field in fields}
        self.offsets: dict[str, int] = {}
        end = 0
        for name, field in self.fields.items():
            alignment = struct.calcsize("=" + field.code[0])
            self.offsets[name] = end + -end % alignment
            end = self.offsets[name] + struct.calcsize("=" + field.code)
        self.size = end + -end % 8

    def store(self, packed: Any, name: str, value: Any) -> None:
        struct.pack_into("=" + self.fields[name].code, packed, self.offsets[name], value)

    def scalars(self) -> list[Field]:
        """Those that a caller chooses."""
        return [each for each in self.fields.values() if each.schema and each.code != TENSOR]


ATTENTION = Layout(FIRST_RELEASE + APPENDED)
MERGE = Layout([*_HEAD, *_tensors("outs lses out lse")])
DROPOUT = Layout([*_HEAD, Field("dropout", "d", "float"), *_tensors("rng_state keep")])

if TYPE_CHECKING:
    Options = Any
else:
    # The layout, then the scalars of oneflash_attention.
    Options = collections.namedtuple(
        "Options", ["heads_first", *(field.name for field in ATTENTION.scalars())]
    )


def describe_result(name: str, arrays: Mapping[str, Any], heads_first: bool) -> tuple[Shape, Any]:
    rule = ATTENTION.fields[name].rule
    assert rule is not None, f"{name} is no result"
    return rule(arrays, heads_first)


def gradients_for(inputs: Iterable[str]) -> tuple[str, ...]:
    """The results that differentiate those of `inputs` that have a gradient.

    A backward always makes the first three.
    """
    named = ["d" + name for name in ("q", "k", "v", *inputs)]
    return tuple(dict.fromkeys(name for name in named if name in ATTENTION.fields))


def written_by(direction: str, given: Collection[str]) -> list[str]:
    """Those of the `given` tensors that a pass writes."""
    results = [name for name in given if ATTENTION.fields[name].rule]
    if direction == "backward":
        return [name for name in results if not ATTENTION.fields[name].backward_only]
    return [*results, "k", "v"] if "k_new" in given else results

"""The forward pass on NumPy's and CuPy's arrays."""

from __future__ import annotations

from collections.abc import Sequence

from oneflash._arrays import Array, Arrays
from oneflash._calls import Call
from oneflash._fields import Options, written_by
from oneflash._kinds import plain_kind_of
from oneflash._overlap import OverlapCheck

_MOST_PREPARED = 256
_prepared: dict[object, Call] = {}


def attend(options: Options, arrays: Arrays, want_lse: bool = True) -> Sequence[Array]:
    """Returns out, and lse if it is wanted."""
    kind, written = plain_kind_of("q", arrays["q"]), written_by("forward", arrays)
    arrays = {name: kind.addressable(name, x, name in written) for name, x in arrays.items()}
    if options.dropout and "rng_state" not in arrays:
        arrays["rng_state"] = kind.draw_rng_state(arrays["q"])
    given = list(arrays.values())
    key = options, want_lse, *arrays, *[(x.shape, x.strides, x.dtype, kind.place(x)) for x in given]
    call = _prepared.get(key)
    if call is None:
        if len(_prepared) >= _MOST_PREPARED:
            _prepared.clear()
        wanted = ["out"] * ("out" not in arrays) + ["lse"] * bool(want_lse)
        call = _prepared[key] = Call(kind, "forward", options, arrays, wanted)
    if "out" not in arrays:
        return call.run(given)
    OverlapCheck(kind, arrays)(given)
    return arrays["out"], *call.run(given)


def max_scores(options: Options, arrays: Arrays) -> Array:
    kind = plain_kind_of("q", arrays["q"])
    arrays = {name: kind.addressable(name, x) for name, x in arrays.items()}
    return Call(kind, "forward", options, arrays, ["lse"]).run(list(arrays.values()))[0]

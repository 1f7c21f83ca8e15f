"""The arguments of torch.ops.oneflash's attention operators."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from oneflash._arrays import Arrays
from oneflash._fields import APPENDED, FIRST_RELEASE, TENSOR, Field, Options


class Schema:
    """Saved programs call the operators, so new arguments come last and have defaults."""

    def __init__(self, is_backward: bool) -> None:
        first, appended = (
            [each for each in fields if each.schema and (is_backward or not each.backward_only)]
            for fields in (FIRST_RELEASE, APPENDED)
        )
        first.sort(key=lambda field: (field.code != TENSOR, field.backward_only))
        first.insert(
            [each.name for each in first].index("flags"), Field("heads_first", "?", "bool")
        )
        self.fields, self.required = first + appended, len(first)
        self.names = tuple(field.name for field in self.fields)
        self.defaults = tuple(None if field.code == TENSOR else 0 for field in self.fields)
        self.tensors = [(i, x.name) for i, x in enumerate(self.fields) if x.code == TENSOR]
        self.pick_options = operator.itemgetter(*map(self.names.index, Options._fields))

    def parameters(self, written: Sequence[str] = ()) -> str:
        texts = []
        for index, field in enumerate(self.fields):
            kind = f"Tensor({field.name}!)" if field.name in written else field.schema
            default = f"={self.defaults[index]}" if index >= self.required else ""
            texts.append(f"{kind} {field.name}{default}")
        return ", ".join(texts)

    def flatten(self, options: Options, arrays: Arrays) -> list[Any]:
        values = {**arrays, **dict(zip(_OPTION_NAMES, options))}
        return [values.get(name) for name in self.names]

    def unflatten(self, values: Sequence[Any]) -> tuple[Options, Arrays]:
        values = (*values, *self.defaults[len(values) :])  # torch drops trailing defaults
        arrays = {name: values[i] for i, name in self.tensors if values[i] is not None}
        return Options._make(self.pick_options(values)), arrays


_OPTION_NAMES = Options._fields
FORWARD, BACKWARD = Schema(is_backward=False), Schema(is_backward=True)

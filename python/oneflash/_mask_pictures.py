"""Pictures of a BlockMask. A shade is the visible share of a cell, from 0 to 1."""

from __future__ import annotations

import html
import math
from typing import Any

Shades = Any  # a NumPy matrix


def _shrunk(shades: Shades, cells: int) -> Shades:
    """Averages squares of cells, to leave at most `cells` a side."""
    import numpy

    if not shades.size:
        return shades
    step = math.ceil(max(shades.shape) / cells)
    for axis, count in enumerate(shades.shape):
        starts = numpy.arange(0, count, step)
        sizes = numpy.expand_dims(numpy.diff(starts, append=count), 1 - axis)
        shades = numpy.add.reduceat(shades, starts, axis) / sizes
    return shades


def as_text(shades: Shades, width: int) -> str:
    return "\n".join(
        "".join(2 * ("█" if shade == 1 else "·░▒▓"[math.ceil(shade * 3)]) for shade in row)
        for row in _shrunk(shades, max(width // 2, 1)).tolist()
    )


def as_svg(shades: Shades, title: str) -> str:
    shades = _shrunk(shades, 64)
    rows, columns = shades.shape
    cells = "".join(
        f'<rect x="{x}" y="{y}" width="1" height="1" opacity="{shades[y, x]:.2f}"/>'
        for y, x in zip(*shades.nonzero())
    )
    side = 320 / max(rows, columns)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {columns} {rows}" '
        f'width="{columns * side:.0f}" height="{rows * side:.0f}" fill="#1f5fbf" '
        f'shape-rendering="crispEdges"><title>{html.escape(title)}</title>'
        f'<rect width="{columns}" height="{rows}" fill="#eee"/>{cells}</svg>'
    )

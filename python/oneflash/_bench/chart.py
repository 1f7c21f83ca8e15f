"""Draws a run: one panel of bars for each group and pass."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from oneflash._bench import report
from oneflash._bench.report import FA3_LEVEL, Result, Run

_OUR_COLOURS = ("#d9480f", "#f59f00", "#c2255c", "#862e9c")
_PEERS = {
    "cudnn": ("cuDNN", "#2f6f9f"),
    "flash": ("FlashAttention-2 (torch)", "#adb5bd"),
    "fa3": ("FlashAttention-3", "#495057"),
    FA3_LEVEL: ("FlashAttention-3 (carried over, not run)", "#495057"),
    "efficient": ("torch efficient", "#74a892"),
    "torch": ("torch", "#2f6f9f"),
    "flex": ("FlexAttention", "#7f7fb8"),
    "stored": ("stored matrix", "#8d6e63"),
    "alias": ("oneflash as flash_attn", "#ffa94d"),
}


def _panel(axes: Any, run: Run, results: list[Result]) -> None:
    unit, scale = report.unit_of(run, results[0])
    styles = {name: (name, _OUR_COLOURS[index % 4]) for index, name in enumerate(run["ours"])}
    styles.update(_PEERS)
    names = [name for name in styles if any(report.speed_of(result, name) for result in results)]
    for index, name in enumerate(names):
        width = 0.8 / len(names)
        places = [row - 0.4 + (index + 0.5) * width for row in range(len(results))]
        heights = [(report.speed_of(result, name) or 0) / scale for result in results]
        label, colour = styles[name]
        axes.bar(places, heights, width, label=label, color=colour, zorder=2)
    labels = [result["row"].replace(" ", "\n", 2) for result in results]
    axes.set_xticks(range(len(results)), labels, fontsize=8)
    axes.set_xlim(-0.6, len(results) - 0.4)
    axes.set_ylabel(unit)
    axes.set_title(f"{results[0]['group']}, {results[0]['pass']}", loc="left")
    axes.grid(axis="y", color="#e9ecef")
    axes.spines[["top", "right"]].set_visible(False)
    if names:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(names), frameon=False)


def draw(run: Run, path: Path) -> None:
    panels: dict[tuple[str, str, bool], list[Result]] = {}
    for result in run["results"]:
        panels.setdefault((result["group"], result["pass"], result["decode"]), []).append(result)
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(12, 0.4 + 3 * len(panels)), layout="constrained")
        figure.suptitle(f"{run['device_name']} (higher is better)")
        for index, results in enumerate(panels.values()):
            _panel(figure.add_subplot(len(panels), 1, index + 1), run, results)
        figure.savefig(path, dpi=130)

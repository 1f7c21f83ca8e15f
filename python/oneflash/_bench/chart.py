"""Draws a run: bars for each group and pass, and a dot for each row of a sweep."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from oneflash._bench import report
from oneflash._bench.report import Result, Run

_OUR_COLOURS = ("#d9480f", "#f59f00", "#c2255c", "#862e9c")
_PEERS = {
    "cudnn": ("cuDNN", "#2f6f9f"),
    "flash": ("FlashAttention-2 (torch)", "#adb5bd"),
    "fa3": ("FlashAttention-3", "#495057"),
    "fa4": ("FlashAttention-4", "#7c8b9a"),
    "efficient": ("torch efficient", "#74a892"),
    "torch": ("torch", "#2f6f9f"),
    "flex": ("FlexAttention", "#7f7fb8"),
    "stored": ("stored matrix", "#8d6e63"),
    "alias": ("oneflash as flash_attn", "#ffa94d"),
    "sdpa": ("oneflash as SDPA", "#ffd8a8"),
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


def _ratio_panel(axes: Any, run: Run, results: list[Result]) -> None:
    families = list(dict.fromkeys(result["family"] or result["row"] for result in results))
    for index, name in enumerate(run["ours"]):
        points = [
            (ratio, families.index(result["family"] or result["row"]) + 0.2 * index)
            for result in results
            if (ratio := report.ratio_to_best(run, result, name))
        ]
        if points:
            axes.scatter(*zip(*points), 18, _OUR_COLOURS[index % 4], alpha=0.55, label=name)
    axes.axvline(1, color="#495057", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(LogLocator(2, (1, 1.25, 1.5)))
    axes.xaxis.set_major_formatter("{x:.3g}")
    axes.set_xlabel("speed over the best peer's")
    axes.set_yticks(range(len(families)), families, fontsize=8)
    axes.invert_yaxis()
    axes.set_title(results[0]["group"], loc="left")
    axes.grid(color="#e9ecef")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    if len(run["ours"]) > 1:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False)


def draw(run: Run, path: Path) -> None:
    panels: dict[tuple[object, ...], list[Result]] = {}
    for result in run["results"]:
        group = result["group"]
        key = (group,) if group in report.RANKED else (group, result["pass"], result["decode"])
        panels.setdefault(key, []).append(result)
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(12, 0.4 + 3.5 * len(panels)), layout="constrained")
        figure.suptitle(f"{run['device_name']} (higher is better)")
        for index, results in enumerate(panels.values()):
            panel = _ratio_panel if results[0]["group"] in report.RANKED else _panel
            panel(figure.add_subplot(len(panels), 1, index + 1), run, results)
        figure.savefig(path, dpi=130)

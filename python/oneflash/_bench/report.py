"""Turns results into tables and summaries. A run is the dictionary that --json stores."""

from __future__ import annotations

import collections
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

Result = dict[str, Any]
Run = dict[str, Any]

BEST = "best peer"
RANKED = ("hard", "sweep")  # groups whose rows are too unlike to compare but by their ratios
_OUR_ROUTES = ("alias", "sdpa")
_IN_MICROSECONDS = ("host", *RANKED)
_WORST_ROWS = 15


def unit_of(run: Run, result: Result) -> tuple[str, float]:
    if result["decode"]:
        return "GB/s", 1e9
    return ("TFLOP/s", 1e12) if run["device"] == "cuda" else ("GFLOP/s", 1e9)


def speed_of(result: Result, name: str) -> float | None:
    speed: float | None = result["entries"].get(name, {}).get("speed")
    return speed


def peer_speeds(run: Run, result: Result) -> dict[str, float]:
    names = [name for name in result["entries"] if name not in (*run["ours"], *_OUR_ROUTES)]
    speeds = {name: speed for name in names if (speed := speed_of(result, name))}
    return {**speeds, BEST: max(speeds.values())} if speeds else {}


def ratio_to_best(run: Run, result: Result, ours: str) -> float | None:
    speed, best = speed_of(result, ours), peer_speeds(run, result).get(BEST)
    return speed / best if speed and best else None


def _share_of_ceiling(run: Run, result: Result) -> str:
    """The least time that the bytes or the products need, whichever is more, over our time."""
    least = {
        "bytes": result["bytes"] / run["ceiling"]["bytes"],
        "products": result["flops"] / run["ceiling"]["speed"],
    }
    bound = max(least, key=least.__getitem__)
    return f"{least[bound] / result['entries'][run['ours'][0]]['seconds']:.0%} {bound}"


class Table:
    """Prints one group's results line by line, so that the table is the progress report too."""

    def __init__(self, run: Run, group: str, rows: Sequence[str], columns: Sequence[str]) -> None:
        self.run, self.group, self.columns = run, group, columns
        self.name_width = max(map(len, [group, *rows]))
        self.titles = [*columns, *(f"{name}/best" for name in run["ours"])]
        self.titles += ["us", "ceiling".rjust(12), "peak MB"]
        self.unit = ""

    def _line(self, name: str, direction: str, cells: Sequence[str]) -> str:
        aligned = (cell.rjust(max(len(title), 7)) for cell, title in zip(cells, self.titles))
        return f"{name.ljust(self.name_width)}  {direction:8}  " + "  ".join(aligned)

    def lines(self, result: Result) -> Iterator[str]:
        run, entries = self.run, result["entries"]
        unit, scale = unit_of(run, result)
        if self.group in _IN_MICROSECONDS:
            unit = "us"
        if unit != self.unit:
            self.unit = unit
            yield "\n" + self._line(self.group, unit, self.titles)

        def figure(entry: dict[str, Any]) -> str:
            if "speed" not in entry:
                return str(entry.get("status", ""))
            value = entry["seconds"] * 1e6 if unit == "us" else entry["speed"] / scale
            return f"{value:.{0 if value >= 100 else 1}f}"

        cells = [figure(entries.get(name, {})) for name in self.columns]
        ratios = (ratio_to_best(run, result, name) for name in run["ours"])
        cells += [f"{ratio:.2f}" if ratio else "" for ratio in ratios]
        if speed_of(result, run["ours"][0]):
            cells.append(f"{entries[run['ours'][0]]['seconds'] * 1e6:.1f}")
            cells.append(_share_of_ceiling(run, result))
            peaks = (entries.get(name, {}).get("peak_bytes") for name in self.columns)
            cells.append("/".join(f"{peak / 1e6:.0f}" for peak in peaks if peak is not None))
        yield self._line(result["row"], result["pass"], cells).rstrip()
        for name, entry in entries.items():
            if entry["status"] in ("wrong", "failed") or (
                name in run["ours"] and "reason" in entry
            ):
                yield f"    {name}: {entry['reason']}"


def _sections(run: Run) -> Iterator[tuple[str, list[Result]]]:
    sections: dict[str, list[Result]] = {}
    for result in run["results"]:
        group = result["group"]
        section = group if group in RANKED else f"{group} {result['pass']}"
        sections.setdefault(section, []).append(result)
    for result in run["results"]:
        if result["family"]:
            sections.setdefault(f"sweep, {result['family']}", []).append(result)
        if result["group"] == "grid" and result["row"].endswith(" 1024"):
            sections.setdefault("grid at 1024 tokens", []).append(result)
    return iter(sections.items())


def summarise(run: Run) -> list[dict[str, Any]]:
    """Our speed over each peer's: the geometric mean and the worst row of each group and pass."""
    summary = []
    for section, results in _sections(run):
        for ours in run["ours"]:
            ratios: dict[str, dict[str, float]] = {}
            for result in results:
                speed = speed_of(result, ours)
                others = peer_speeds(run, result)
                if ours != run["ours"][0] and (first := speed_of(result, run["ours"][0])):
                    others[run["ours"][0]] = first
                for peer, other in others.items() if speed else ():
                    row = f"{result['row']} {result['pass']}"
                    ratios.setdefault(peer, {})[row] = (speed or 0.0) / other
            if section.startswith("sweep, "):
                ratios = {peer: ratios[peer] for peer in (BEST, *run["ours"]) if peer in ratios}
            elif len(ratios.keys() - {*run["ours"]}) == 2:
                del ratios[BEST]  # it repeats the only peer
            for peer, by_row in ratios.items():
                worst = min(by_row, key=by_row.__getitem__)
                summary.append(
                    {
                        "section": section,
                        "ours": ours,
                        "against": peer,
                        "geometric_mean": statistics.geometric_mean(by_row.values()),
                        "worst": by_row[worst],
                        "worst_row": worst,
                        "ahead": sum(ratio >= 1 for ratio in by_row.values()) / len(by_row),
                        "rows": len(by_row),
                        "of": len(results),
                    }
                )
    return summary


def _worst_lines(run: Run) -> Iterator[str]:
    ours = run["ours"][0]
    ranked = [
        (ratio, result)
        for result in run["results"]
        if result["group"] in RANKED and (ratio := ratio_to_best(run, result, ours))
    ]
    if ranked:
        yield f"\nWorst rows of {ours}"
    for ratio, result in sorted(ranked, key=lambda each: each[0])[:_WORST_ROWS]:
        entries, speeds = result["entries"], peer_speeds(run, result)
        peer = max(speeds, key=speeds.__getitem__)
        yield (
            f"{ratio:.2f}  {result['row']}, {result['pass']}: {entries[ours]['seconds'] * 1e6:.1f} "
            f"us, {_share_of_ceiling(run, result)}; {peer} {entries[peer]['seconds'] * 1e6:.1f} us"
        )
        for plan in entries[ours].get("plans", []):
            yield textwrap.indent(plan, " " * 6)


def _setup_line(run: Run) -> str:
    spent: dict[str, float] = collections.defaultdict(float)
    for result in run["results"]:
        for name, entry in result["entries"].items():
            spent[name] += entry.get("setup_seconds", 0.0)
    shares = ", ".join(f"{name} {seconds:.1f}" for name, seconds in spent.items())
    return f"Seconds spent compiling, checking and capturing: {shares}."


def summary_lines(run: Run) -> Iterator[str]:
    yield from _worst_lines(run)
    summary = summarise(run)
    labels = [f"{each['section']}: {each['ours']} / {each['against']}" for each in summary]
    if summary:
        yield "\nGeometric means"
    for label, each in zip(labels, summary):
        yield (
            f"{label.ljust(max(map(len, labels)))}  {each['geometric_mean']:.3f} over "
            f"{each['rows']} of {each['of']} rows; {each['ahead']:.0%} at 1.0 or more; "
            f"worst {each['worst']:.3f} ({each['worst_row']})"
        )
    yield f"\n'us' and 'ceiling' are {run['ours'][0]}'s. n/a: not installed, or cannot run the row."
    if run["device"] == "cuda":
        yield "Peak memory is beyond the inputs, in column order; a backward's covers both passes."
    yield _setup_line(run)

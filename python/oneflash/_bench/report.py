"""Turns results into tables and summaries. A run is the dictionary that --json stores."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from oneflash._bench.rows import RECORDED_ON, Recorded

Result = dict[str, Any]
Run = dict[str, Any]

FA3_LEVEL = "fa3 level"
BEST = "best peer"


def unit_of(run: Run, result: Result) -> tuple[str, float]:
    if result["decode"]:
        return "GB/s", 1e9
    return ("TFLOP/s", 1e12) if run["device"] == "cuda" else ("GFLOP/s", 1e9)


def speed_of(result: Result, name: str) -> float | None:
    speed: float | None = result["entries"].get(name, {}).get("speed")
    return speed


def add_fa3_level(run: Run, result: Result, recorded: Recorded) -> None:
    """What FA3 would reach here, where it is not installed and the GPU is the recorded one's."""
    if "H100" not in run["device_name"] or speed_of(result, "fa3"):
        return
    cudnn = speed_of(result, "cudnn")
    if cudnn and recorded.cudnn:
        speed, basis = cudnn * round(recorded.fa3 / recorded.cudnn, 2), "ratio"
    else:
        speed, basis = recorded.fa3 * unit_of(run, result)[1], "absolute"
    result["entries"][FA3_LEVEL] = {"status": "ok", "speed": speed, "carried_over": basis}


def peer_speeds(run: Run, result: Result) -> dict[str, float]:
    names = [name for name in result["entries"] if name not in (*run["ours"], "alias")]
    speeds = {name: speed for name in names if (speed := speed_of(result, name))}
    return {**speeds, BEST: max(speeds.values())} if speeds else {}


class Table:
    """Prints one group's results line by line, so that the table is the progress report too."""

    def __init__(self, run: Run, group: str, rows: Sequence[str], columns: Sequence[str]) -> None:
        self.run, self.group, self.columns = run, group, columns
        self.name_width = max(map(len, [group, *rows]))
        self.titles = [*columns, *(f"{name}/best" for name in run["ours"])]
        self.titles += ["us", "ceiling", "peak MB"]
        self.unit = ""

    def _line(self, name: str, direction: str, cells: Sequence[str]) -> str:
        aligned = (cell.rjust(max(len(title), 7)) for cell, title in zip(cells, self.titles))
        return f"{name.ljust(self.name_width)}  {direction:8}  " + "  ".join(aligned)

    def lines(self, result: Result) -> Iterator[str]:
        run, entries = self.run, result["entries"]
        unit, scale = unit_of(run, result)
        if self.group == "host":
            unit = "us"
        if unit != self.unit:
            self.unit = unit
            yield "\n" + self._line(self.group, unit, self.titles)

        def figure(entry: dict[str, Any]) -> str:
            if "speed" not in entry:
                return str(entry.get("status", ""))
            value = entry["seconds"] * 1e6 if unit == "us" else entry["speed"] / scale
            mark = {"ratio": "*", "absolute": "**"}.get(entry.get("carried_over", ""), "")
            return f"{mark}{value:.{0 if value >= 100 else 1}f}"

        cells = [figure(entries.get(name, {})) for name in self.columns]
        best = peer_speeds(run, result).get(BEST)
        speeds = [speed_of(result, name) for name in run["ours"]]
        cells += [f"{speed / best:.2f}" if speed and best else "" for speed in speeds]
        if speeds[0]:
            cells.append(f"{entries[run['ours'][0]]['seconds'] * 1e6:.1f}")
            cells.append("" if result["decode"] else f"{speeds[0] / run['ceiling']['speed']:.0%}")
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
        sections.setdefault(f"{result['group']} {result['pass']}", []).append(result)
    for result in run["results"]:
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
            if len(ratios.keys() - {*run["ours"]}) == 2:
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
                        "rows": len(by_row),
                        "of": len(results),
                    }
                )
    return summary


def summary_lines(run: Run) -> Iterator[str]:
    summary = summarise(run)
    labels = [f"{each['section']}: {each['ours']} / {each['against']}" for each in summary]
    if summary:
        yield "\nGeometric means"
    for label, each in zip(labels, summary):
        yield (
            f"{label.ljust(max(map(len, labels)))}  {each['geometric_mean']:.3f} over "
            f"{each['rows']} of {each['of']} rows; worst {each['worst']:.3f} ({each['worst_row']})"
        )
    yield f"\n'us' and 'ceiling' are {run['ours'][0]}'s. n/a: not installed, or cannot run the row."
    if run["device"] == "cuda":
        yield "Peak memory is beyond the inputs, in column order; a backward's covers both passes."
    if any(FA3_LEVEL in result["entries"] for result in run["results"]):
        yield (
            f"FA3 was not run. Its level is carried over from {RECORDED_ON}:\n"
            "  * is this run's cuDNN times the FA3/cuDNN ratio there; ** is FA3's figure there."
        )

"""The file of `oneflash bench --report`. People publish it, so it holds only what this names."""

from __future__ import annotations

import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from oneflash import _abi
from oneflash._bench.report import Result, Run, peer_speeds, speed_of

_OF_RUN = ("oneflash", "nvcc", "torch", "cudnn", "device_name", "ceiling", "timing", "seed")
_OF_GPU = ("architecture", "multiprocessors", "memory_bytes", "backend")
_SETTINGS = ("ONEFLASH_BACKEND", "ONEFLASH_CANDIDATE", "ONEFLASH_POSE_AS", "ONEFLASH_VARIANT")
# A path may name the user, and may have spaces in it.
_FROM_A_PATH_ON = re.compile(r"\S*[/\\].*")


def _gpu() -> dict[str, Any]:
    cuda = _abi.describe(True)["cuda"]
    device = (cuda.get("devices") or [{}] * torch.cuda.device_count())[torch.cuda.current_device()]
    return {"driver": cuda.get("driver"), **{name: device.get(name) for name in _OF_GPU}}


def _row(run: Run, result: Result) -> dict[str, Any]:
    (name,) = run["ours"]
    ours = result["entries"][name]
    row = {"row": result["row"], "pass": result["pass"], "result": ours["status"]}
    if "reason" in ours:
        row["reason"] = _FROM_A_PATH_ON.sub("(a path)", ours["reason"])
    if speed := speed_of(result, name):
        row["microseconds"] = round(ours["seconds"] * 1e6, 1)
        peers = peer_speeds(run, result)
        row["ratios"] = {peer: round(speed / other, 3) for peer, other in peers.items()}
    return {**row, "plans": ours.get("plans", [])}


def write(run: Run, path: Path) -> None:
    found = {
        **{name: run[name] for name in _OF_RUN if name in run},
        **(_gpu() if run["device"] == "cuda" else {}),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "settings": {name: os.environ[name] for name in _SETTINGS if name in os.environ},
        "failed_rows": run.get("failed_rows", []),
        "rows": [_row(run, result) for result in run["results"]],
    }
    path.write_text(json.dumps(found, indent=1) + "\n", encoding="utf-8")

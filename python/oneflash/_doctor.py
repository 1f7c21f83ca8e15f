"""`oneflash doctor`: what is installed, whether each device works, and what to do if not."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import oneflash
from oneflash import _abi, _hint, _switch
from oneflash._activate import find_fa4, is_alias

Findings = dict[str, Any]

_TOLERANCE = 5e-3  # float16 results of size 1 to 3
_HANDED_OVER = "flash-attn's functions are handed to torch's attention"
_PLAIN_HANDED_OVER = "flash-attn's functions and activate('sdpa') hand plain calls to torch"
_DISTRIBUTIONS = {
    "flash_attn": "flash-attn",
    "flash_attn_2_cuda": "flash-attn",
    "flash_attention": "flash-attention",
    "flash_attn_interface": "flash-attn-3",
    "flash_attn_3": "flash-attn-3",
}


def _version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _optional(module: str) -> Any:
    return importlib.import_module(module) if importlib.util.find_spec(module) else None


def _on_device(gpu: int | None, inputs: Any) -> Any:
    """None if no installed library can reach that GPU."""

    def attend(stacked: Any) -> Any:
        return oneflash.attention(*stacked, causal=True, layout="bhsd")

    if gpu is None:
        return attend(inputs)
    if (torch := _optional("torch")) and gpu < torch.cuda.device_count():
        return attend(torch.from_numpy(inputs).cuda(gpu)).cpu().numpy()
    if cupy := _optional("cupy"):
        with cupy.cuda.Device(gpu):
            return attend(cupy.asarray(inputs)).get()
    return None


def _try(attend: Callable[[Any, Any], Any], device: Any) -> Findings:
    """A small causal call, against float64."""
    import numpy

    inputs = numpy.random.default_rng(0).standard_normal((3, 1, 2, 200, 64)).astype("float16")
    q, k, v = inputs.astype("float64")
    weights = numpy.tril(numpy.exp(q @ k.swapaxes(-1, -2) / 8))
    exact = weights @ v / weights.sum(-1, keepdims=True)
    try:
        out = attend(device, inputs)
    except Exception as failure:
        return {"ok": False, "detail": f"{type(failure).__name__}: {failure}"}
    if out is None:
        return {"ok": None, "detail": "not run: it needs CuPy, or a torch that is built for CUDA"}
    error = float(numpy.nan_to_num(abs(numpy.asarray(out) - exact), nan=1e30).max())
    return {"ok": error <= _TOLERANCE, "detail": f"largest error {error:.1e}"}


def _examine_jax() -> Findings:
    """The check on the CPU and on each NVIDIA GPU that JAX has, or why there are none."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a job may be using the GPU
    try:
        if not (jax := _optional("jax")):
            return {"checks": {}, "error": None}
        ours = importlib.import_module("oneflash.jax")
        gpus = [each for each in jax.local_devices() if str(each).startswith("cuda")]
        devices = {"cpu": jax.local_devices(backend="cpu")[0], **{str(x): x for x in gpus}}
    except Exception as failure:
        return {"checks": {}, "error": str(failure)}

    def attend(device: Any, inputs: Any) -> Any:
        out = ours.attention(*jax.device_put(list(inputs), device), causal=True, layout="bhsd")
        return out.block_until_ready()

    return {"checks": {name: _try(attend, each) for name, each in devices.items()}, "error": None}


def _handovers() -> Findings:
    """For each of torch's devices on which all calls or the plain ones go to torch, the reason."""
    try:
        import torch

        from oneflash._torch.handover import device_reason, faster
    except Exception:  # no torch, or one that other findings speak of
        return {"handed_to_torch": [], "faster_in_torch": []}
    devices = [torch.device("cpu")]
    for kind in ("cuda", "xpu", "mps"):
        module = getattr(torch, kind)
        devices += [torch.device(kind, index) for index in range(module.device_count())]
    served = [device for device in devices if not device_reason(device)]
    return {
        "handed_to_torch": list(filter(None, map(device_reason, devices))),
        "faster_in_torch": list(filter(None, map(faster.explain, served))),
    }


def _owner(module: str) -> Findings:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        return {"owner": None}
    if is_alias(spec.origin):
        return {"owner": "oneflash", "path": spec.origin}
    # In a process of its own, since a mismatched binary may crash the one that loads it.
    code = f"import importlib.util as u\nif u.find_spec('torch'): import torch\nimport {module}"
    trial = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    last_line = (trial.stderr.strip().splitlines() or ["it crashed"])[-1]
    return {"owner": "other", "path": spec.origin, "error": last_line if trial.returncode else None}


def _fa4_owner() -> Findings:
    """Without importing flash_attn, which holds it."""
    if (folder := find_fa4()) is None:
        return {"owner": None}
    return {"owner": "oneflash" if is_alias(str(folder)) else "other", "path": str(folder)}


def _advice(found: Findings) -> Iterator[tuple[bool, str]]:
    """Yields (is a problem, text)."""
    cuda = found["cuda"]
    has_gpu = bool(cuda.get("devices")) or shutil.which("nvidia-smi") is not None
    if has_gpu and not cuda["architectures"]:
        yield True, "This build has no GPU code. Install a release wheel, or rebuild with nvcc."
    elif has_gpu and cuda.get("error"):
        yield True, f"The NVIDIA driver cannot be used: {cuda['error']}"
    for device in found["devices"]:
        if device.get("error"):
            yield True, f"{device['device']}: {device['error']}"
        elif device["check"]["ok"] is False:
            yield True, f"A small call failed on {device['device']}: {device['check']['detail']}"
    if found["jax"]["error"]:
        yield False, f"oneflash.jax cannot be used: {found['jax']['error']}"
    for name, check in found["jax"]["checks"].items():
        if not check["ok"]:
            yield True, f"A small call through JAX failed on {name}: {check['detail']}"
    if forced := found["environment"].get("ONEFLASH_BACKEND"):
        yield False, f"ONEFLASH_BACKEND={forced} makes every other back end's calls fail: unset it."
    yield from ((False, f"{_HANDED_OVER}: {why}.") for why in found["handed_to_torch"])
    yield from ((False, f"{_PLAIN_HANDED_OVER}: {why}.") for why in found["faster_in_torch"])
    torch_version = found["versions"]["torch"]
    if torch_version and [int(part) for part in torch_version.split(".")[:2]] < [2, 4]:
        yield True, f"torch is {torch_version}, but oneflash needs 2.4 or later: upgrade it."
    for module in ("flash_attn", "flash_attn_interface"):
        name, group = found["names"][module], "fa2" if module == "flash_attn" else "fa3"
        if name["owner"] == "other":
            state = f"is broken ({name['error']})" if name["error"] else "is not oneflash's"
            yield (
                bool(name["error"]),
                f"{module} at {name['path']} comes first and {state}. To use oneflash's, run "
                f"`pip uninstall {_DISTRIBUTIONS[module]}`, or call oneflash.activate({group!r}) "
                "before importing it.",
            )
    owner = found["names"]["flash_attn"]["owner"]
    if owner == "oneflash" and not any(device["backend"] for device in found["devices"][1:]):
        yield False, f"There is no NVIDIA GPU that oneflash can use. {_hint.NO_GPU}"
    if found["aliases"] == "off":
        yield False, "flash-attn's names are hidden. `oneflash aliases on` restores them."
    elif owner is None:
        yield (
            False,
            "flash_attn is not on the path, as after `pip install --target` or with PYTHONPATH. "
            "Call oneflash.activate('fa2') before importing it.",
        )


def examine() -> Findings:
    build = _abi.describe(True)
    cpu = build["cpu"]
    name = f"{platform.machine()}, {cpu['instruction_set']}, {cpu['threads']} threads"
    devices = [{"device": "cpu", "name": name, "backend": "cpu", "check": _try(_on_device, None)}]
    for gpu in build["cuda"].get("devices") or []:
        unusable = {"ok": False, "detail": gpu["error"]}
        check = _try(_on_device, gpu["index"]) if gpu["backend"] else unusable
        name = f"{gpu['name']}, {gpu['architecture']}"
        devices.append({**gpu, "device": f"cuda:{gpu['index']}", "name": name, "check": check})
    versions = {"oneflash": build["version"], "python": platform.python_version()}
    versions.update({name: _version_of(name) for name in ("torch", "jax", "numpy", "transformers")})
    found = {
        "versions": versions,
        "library": str(_abi.LIBRARY_PATH),
        "environment": {
            key: text for key, text in os.environ.items() if key.startswith("ONEFLASH_")
        },
        "cpu": cpu,
        "cuda": build["cuda"],
        "devices": devices,
        "jax": _examine_jax(),
        **_handovers(),
        "aliases": _switch.state(),
        "names": {
            **{module: _owner(module) for module in _DISTRIBUTIONS},
            "flash_attn.cute": _fa4_owner(),
        },
    }
    advice = list(_advice(found))
    found["problems"] = [text for is_problem, text in advice if is_problem]
    found["notes"] = [text for is_problem, text in advice if not is_problem]
    return found


def _lines(found: Findings) -> Iterator[str]:
    cuda = found["cuda"]
    yield ", ".join(f"{name} {number}" for name, number in found["versions"].items() if number)
    yield f"library   {found['library']}"
    compiled = f"{' '.join(cuda['architectures'])} (nvcc {cuda['nvcc']})"
    yield f"GPU code  {compiled if cuda['architectures'] else 'none'}"
    yield f"driver    {'CUDA ' + cuda['driver'] if cuda.get('driver') else 'none'}"
    for device in found["devices"]:
        verdict = {True: "ok, ", False: "FAILED, ", None: ""}[device["check"]["ok"]]
        yield (
            f"{device['device']:9} {device['name']}: back end {device['backend'] or 'none'}; "
            f"{verdict}{device['check']['detail']}"
        )
    for name, check in found["jax"]["checks"].items():
        yield f"JAX       {name}: {'ok' if check['ok'] else 'FAILED'}, {check['detail']}"
    yield ""
    for module, name in found["names"].items():
        owner = name["path"] if name["owner"] == "other" else name["owner"] or "not present"
        yield f"{module:21} {owner}"
    yield ""
    yield from (f"Note: {text}" for text in found["notes"])
    yield from (f"Problem: {text}" for text in found["problems"])
    if not found["problems"]:
        yield "No problems found."


def main(as_json: bool) -> int:
    found = examine()
    print(json.dumps(found, indent=1) if as_json else "\n".join(_lines(found)))
    return int(bool(found["problems"]))

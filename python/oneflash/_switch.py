"""`oneflash aliases off` and `on`: hides and restores flash-attn's names in one environment.

Off, oneflash.pth is a comment. It holds its own former text and the files of the alias wheels, so
uninstalling oneflash in that state leaves nothing behind.
"""

from __future__ import annotations

import json
import os
import sys
from importlib import metadata
from pathlib import Path

_PATH_FILE = "oneflash.pth"
_OFF = "# Hidden until `oneflash aliases on`: "
_BYTES = "latin-1"  # maps each byte to one character


def _path_file() -> Path | None:
    try:
        path = Path(str(metadata.distribution("oneflash").locate_file(_PATH_FILE)))
    except metadata.PackageNotFoundError:
        return None
    return path if path.is_file() else None


def _hidden(path_file: Path) -> dict[str, dict[str, str]]:
    """For each distribution, the text of each file that is hidden."""
    text = path_file.read_bytes().decode(_BYTES)
    return json.loads(text[len(_OFF) :]) if text.startswith(_OFF) else {}


def _write(path: Path, text: str) -> None:
    """Through a new file, since uv links the old one to its cache and to other environments."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(path.name + ".new")
    draft.write_bytes(text.encode(_BYTES))
    os.replace(draft, path)


def _installed(site: Path) -> dict[str, metadata.Distribution]:
    return {
        name: found
        for name in ("flash_attn", "flash_attn_3", "flash_attn_4")
        for found in metadata.distributions(name=name, path=[str(site)])
    }


def _hide(path_file: Path) -> None:
    site = path_file.parent

    def texts(names: list[str]) -> dict[str, str]:
        return {name: (site / name).read_bytes().decode(_BYTES) for name in names}

    wheels = {
        name: texts([str(file) for file in found.files or ()])
        for name, found in _installed(site).items()
        if "Generator: oneflash" in (found.read_text("WHEEL") or "")
    }
    hidden = _hidden(path_file) or {"oneflash": texts([_PATH_FILE])}
    _write(path_file, f"{_OFF}{json.dumps({**hidden, **wheels})}\n")
    paths = [site / name for files in wheels.values() for name in files]
    for path in paths:
        path.unlink()
    for folder in {path.parent for path in paths} - {site}:
        folder.rmdir()


def _restore(path_file: Path) -> None:
    site, hidden = path_file.parent, _hidden(path_file)
    since = _installed(site)  # such as a real flash-attn, whose files must stay as they are
    for distribution in sorted(hidden.keys() - since.keys()):  # oneflash's own comes last
        for name, text in hidden[distribution].items():
            _write(site / name, text)


def state() -> str | None:
    """Is "on" or "off", or None where oneflash runs without having been installed."""
    path_file = _path_file()
    return None if path_file is None else "off" if _hidden(path_file) else "on"


def main(wanted: str | None) -> int:
    path_file = _path_file()
    if path_file is None:
        print(
            f"oneflash aliases: {sys.executable} has no {_PATH_FILE}, so there is nothing to "
            "switch. Here only oneflash.activate provides flash-attn's names.",
            file=sys.stderr,
        )
        return 1
    try:
        if wanted:
            (_hide if wanted == "off" else _restore)(path_file)
    except OSError as error:
        print(f"oneflash aliases: cannot change {path_file.parent}: {error}", file=sys.stderr)
        return 1
    print(f"flash-attn's names are {state()} in {path_file.parent}")
    return 0

"""Switches other libraries over to oneflash, for this process."""

from __future__ import annotations

import importlib
import sys
import warnings
from pathlib import Path
from typing import Any

from oneflash._imports import when_imported

ALIAS_FOLDER = Path(__file__).resolve().parent / "_aliases"
ALIASES = {
    "fa2": ("flash_attn", "flash_attn_2_cuda", "flash_attention"),
    "fa3": ("flash_attn_interface", "flash_attn_3", "flash_attn_config"),
}


def is_alias(file: str | None) -> bool:
    return file is not None and ALIAS_FOLDER in Path(file).resolve().parents


def _is_frozen_alias(name: str, file: str) -> bool:
    """PyInstaller moves the modules to its own top folder, and our hook their metadata."""
    top = Path(getattr(sys, "_MEIPASS", ALIAS_FOLDER))
    ours = (ALIAS_FOLDER / name).glob("*.dist-info/METADATA")
    copies = [(top / path.parent.name / path.name, path) for path in ours]
    return top in Path(file).parents and any(
        copy.is_file() and copy.read_bytes() == path.read_bytes() for copy, path in copies
    )


def _put_aliases_first(name: str) -> None:
    for module_name in ALIASES[name]:
        file = getattr(sys.modules.get(module_name), "__file__", None)
        if file is not None and not (is_alias(file) or _is_frozen_alias(name, file)):
            raise RuntimeError(
                f"activate({name!r}) comes too late: {module_name} is already imported, from {file}"
            )
    folder = ALIAS_FOLDER / name
    sys.path[:] = [str(folder), *_path_without(folder)]
    importlib.invalidate_caches()


def _path_without(folder: Path) -> list[str]:
    others = [entry for entry in sys.path if Path(entry).resolve() != folder]
    if len(others) == len(sys.path) and "transformers" in sys.modules:
        warnings.warn(
            f"call oneflash.activate({folder.name!r}) before importing transformers, which looks "
            "for flash attention only once",
            stacklevel=4,
        )
    return others


def find_fa4() -> Path | None:
    """The flash_attn/cute on the path, a real one before ours. flash-attn 2's own is too old."""
    found = []
    for entry in map(Path, sys.path):
        in_fa2 = (entry / "flash_attn/__init__.py").is_file()
        if (entry / "flash_attn/cute/__init__.py").is_file():
            wheels = entry.glob("flash_attn_4-*-info")
            if not in_fa2 or any("oneflash" not in each.name for each in wheels):
                found.append(entry / "flash_attn/cute")
    return min(found, key=lambda path: is_alias(str(path)), default=None)


def _add_fa4() -> None:
    """It is a folder of flash_attn, whoever owns that."""
    found, folder = find_fa4(), ALIAS_FOLDER / "fa4"
    if found and not is_alias(str(found)):
        return
    file = getattr(sys.modules.get("flash_attn.cute"), "__file__", None)
    if file is not None and not is_alias(file):
        raise RuntimeError(
            f"activate('fa4') comes too late: flash_attn.cute is already imported, from {file}"
        )
    sys.path[:] = [*_path_without(folder), str(folder)]
    importlib.invalidate_caches()

    def extend(parent: Any) -> None:
        parent.__path__ = [*dict.fromkeys([str(folder / "flash_attn"), *parent.__path__])]

    when_imported("flash_attn", extend)


def _check_names(function: str, names: tuple[str, ...], known: tuple[str, ...]) -> None:
    if not names or any(name not in known for name in names):
        raise ValueError(f"{function} was given {names}, but takes one or more of {known}")


def activate(*names: str) -> None:
    """Makes other code use oneflash. Each name may be given more than once.

    "fa2", "fa3": the module names of flash-attn 2 or 3 import oneflash, even beside the real ones.
    "fa4": flash_attn.cute imports oneflash, unless a real flash-attn 4 is installed.
    "transformers": registers attn_implementation="onefa".
    "sdpa": torch's scaled_dot_product_attention runs on oneflash, until deactivate("sdpa").
    "flex": likewise torch's flex_attention, until deactivate("flex").
    """
    _check_names("activate", names, (*ALIASES, "fa4", "transformers", "sdpa", "flex"))
    for name in ALIASES:  # first, since transformers looks for them as it is imported
        if name in names:
            _put_aliases_first(name)
    if "fa4" in names:
        _add_fa4()
    if "transformers" in names:
        from oneflash._torch import transformers

        transformers.register()
    if "sdpa" in names:
        from oneflash._torch import sdpa_override

        sdpa_override.install()
    if "flex" in names:
        from oneflash._torch.flex import override

        override.install()


def deactivate(*names: str) -> None:
    """Undoes activate("sdpa") or activate("flex"), the ones that change what working code does."""
    _check_names("deactivate", names, ("sdpa", "flex"))
    if "sdpa" in names:
        from oneflash._torch import sdpa_override

        sdpa_override.remove()
    if "flex" in names and (override := sys.modules.get("oneflash._torch.flex.override")):
        override.remove()

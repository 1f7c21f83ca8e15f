"""The build back end: scikit-build-core, which drops any .dist-info folder inside a package.

The aliases' metadata lives in two such folders, so they are put back into the finished wheel.
Each has an empty RECORD: pip then finds nothing to remove, and can install the real package.
"""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

from alias_wheels import ALIASES, write_wheel
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403  (the other hooks)


def build_wheel(  # type: ignore[no-redef]
    wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None
) -> str:
    name = build.build_wheel(wheel_directory, config_settings, metadata_directory)
    wheel = Path(wheel_directory, name)
    files = {
        path.relative_to(ALIASES.parents[1]).as_posix(): path.read_bytes()
        for path in sorted(ALIASES.glob("*/*.dist-info/*"))
    }
    with zipfile.ZipFile(wheel) as archive:
        files.update({member: archive.read(member) for member in archive.namelist()})
    write_wheel(wheel, "-".join(name.split("-")[:2]) + ".dist-info", files)
    return name

"""Publishes a finished release on GitHub, through its `gh` command."""

from __future__ import annotations

from pathlib import Path

from packaging.version import Version

from release import inventory
from release.process import ReleaseError, run


def publish(dist: Path) -> None:
    files = inventory.checked_files(dist)
    manifest = inventory.read_manifest(dist)
    if manifest["kernel_filter"]:
        raise ReleaseError(
            f"{dist} is a trial build, with only the kernels that match "
            f"{manifest['kernel_filter']!r}: a published release must have them all"
        )
    version = manifest["version"]
    # gh keeps the release a draft until the last file is up, and refuses one that exists.
    run(
        *("gh", "release", "create", f"v{version}"),
        f"--title=oneflash {version}",
        f"--target={manifest['commit']}",
        f"--notes={manifest['notes']}",
        *["--prerelease"] * Version(version).is_prerelease,
        *(path.resolve() for path in files),
    )

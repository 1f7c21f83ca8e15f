"""What a release's folder says of itself: its manifest and its checksums."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

from release.process import ReleaseError

CHECKSUMS = "SHA256SUMS"
MANIFEST = "manifest.json"


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def seal(dist: Path, manifest: dict[str, object]) -> None:
    """Writes the manifest, and then the checksums of every file."""
    (dist / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
    lines = [f"{sha256(path)}  {path.name}\n" for path in sorted(dist.iterdir())]
    (dist / CHECKSUMS).write_text("".join(lines))


def read_manifest(dist: Path) -> Any:
    return json.loads((dist / MANIFEST).read_text())


def parse_checksums(text: str) -> dict[str, str]:
    return {
        name: digest for digest, _, name in (line.partition("  ") for line in text.splitlines())
    }


def checked_files(dist: Path) -> list[Path]:
    """Every file of the release in `dist`, once each has matched its checksum."""
    if not (dist / CHECKSUMS).exists():
        raise ReleaseError(f"{dist} has no {CHECKSUMS}: it must be the result of `make release`")
    checksums = parse_checksums((dist / CHECKSUMS).read_text())
    for name, digest in checksums.items():
        if not (dist / name).is_file() or sha256(dist / name) != digest:
            raise ReleaseError(f"{dist / name} is missing, or does not match {CHECKSUMS}")
    return [dist / name for name in (*checksums, CHECKSUMS)]

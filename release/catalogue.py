"""The releases that the site lists: read from folders, or from GitHub."""

from __future__ import annotations

import json
import os
import re
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from packaging.version import InvalidVersion, Version

from release import inventory
from release.process import ReleaseError


@dataclass(frozen=True)
class File:
    name: str
    size: int
    sha256: str
    location: Path | str  # a file to copy into the site, or a URL to link to
    downloads: int | None = None


@dataclass(frozen=True)
class Release:
    version: Version
    date: str
    notes: str
    files: list[File]


def clean_url(name: str, url: str) -> str:
    """Leaves nothing that a browser would run, or that a shell reads inside double quotes."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.netloc:
        raise ReleaseError(f"{name} is {url!r}, but must start with http:// or https:// and a host")
    return quote(url, safe="%/:")


def from_folder(dist: Path) -> Release:
    files = [
        File(path.name, path.stat().st_size, inventory.sha256(path), path)
        for path in inventory.checked_files(dist)
    ]
    manifest = inventory.read_manifest(dist)
    return Release(Version(manifest["version"]), manifest["date"], manifest["notes"], files)


def _fetch(url: str, token: str | None = None) -> tuple[str, str]:
    """Returns the body and the Link header."""
    request = urllib.request.Request(url)
    if token:
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        with urllib.request.urlopen(request, timeout=60) as reply:
            return reply.read().decode(), reply.headers.get("Link", "")
    except OSError as error:
        raise ReleaseError(f"{url} could not be read: {error}") from error


def _paged(url: str) -> Iterator[Any]:
    while url:
        body, links = _fetch(url, os.environ.get("GH_TOKEN"))
        yield from json.loads(body.strip() or "[]")
        following = re.search(r'<([^>]+)>;\s*rel="next"', links)
        url = following[1] if following else ""


def _from_reply(reply: Any) -> Release | None:
    """None for a draft, and for a release that `make release` did not make."""
    urls = {
        asset["name"]: clean_url("a file's URL", asset["browser_download_url"])
        for asset in reply.get("assets") or []
    }
    if reply.get("draft") or inventory.CHECKSUMS not in urls:
        return None
    try:
        version = Version(reply["tag_name"])
    except InvalidVersion:
        return None
    checksums = inventory.parse_checksums(_fetch(urls[inventory.CHECKSUMS])[0])
    if missing := sorted(set(checksums) - set(urls)):
        raise ReleaseError(f"release {version} lacks {', '.join(missing)}")
    files = [
        File(name, asset["size"], checksums.get(name, ""), urls[name], asset.get("download_count"))
        for asset in reply["assets"]
        if (name := asset["name"]) in checksums or name == inventory.CHECKSUMS
    ]
    return Release(version, (reply.get("published_at") or "")[:10], reply.get("body") or "", files)


def from_github() -> list[Release]:
    """Of the repository that GitHub Actions names in the environment."""
    for variable in ("GITHUB_API_URL", "GITHUB_REPOSITORY"):
        if not os.environ.get(variable):
            raise ReleaseError(f"{variable} is not set, but --github needs it")
    api = clean_url("GITHUB_API_URL", os.environ["GITHUB_API_URL"])
    replies = _paged(f"{api}/repos/{os.environ['GITHUB_REPOSITORY']}/releases?per_page=100")
    return [release for release in map(_from_reply, replies) if release]

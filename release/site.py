"""The static site: a landing page, a PEP 503 index and a --find-links page."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import jinja2
from packaging import utils

from release.catalogue import File, Release, clean_url
from release.platforms import ARCHITECTURES, PLATFORMS
from release.process import ROOT, ReleaseError

TEMPLATES = Path(__file__).with_name("templates")
CHART = ROOT / "docs/performance.svg"


@dataclass(frozen=True)
class Link:
    file: File
    release: Release

    @property
    def path(self) -> str:
        """Where the site holds a file that it serves itself."""
        return f"files/{self.release.version}/{self.file.name}"

    def url(self, root: str = "") -> str:
        """`root` leads from the page to the top of the site."""
        location = self.file.location
        url = location if isinstance(location, str) else root + quote(self.path)
        return f"{url}#sha256={quote(self.file.sha256)}" if self.file.sha256 else url

    @property
    def project(self) -> str | None:
        """The name that installers know it by. None if it is no package."""
        name = self.file.name
        try:
            wheel = name.endswith(".whl")
            project = (utils.parse_wheel_filename if wheel else utils.parse_sdist_filename)(name)[0]
        except ValueError:
            return None
        ours = ("oneflash", "flash-attn", "flash-attn-3", "flash-attn-4")
        return project if project in ours else None


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{max(count / 1e3, 0.1):.1f} kB"


def write(releases: list[Release], url: str, folder: Path, chart: Path = CHART) -> None:
    """`url` is where `folder` will be served."""
    root = clean_url("the site's URL", url).rstrip("/") + "/"
    # The newest release that is no nightly build leads, as it does for pip.
    releases = sorted(
        releases, key=lambda r: (not r.version.is_prerelease, r.version), reverse=True
    )
    links = [[Link(file, release) for file in release.files] for release in releases]
    packages: dict[str, Link] = {}
    for link in (link for group in links for link in group):
        if "/" in link.file.name:
            raise ReleaseError(f"a file is named {link.file.name!r}, but must have no slash")
        if isinstance(link.file.location, Path):
            (folder / link.path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(link.file.location, folder / link.path)
        if link.project:
            packages.setdefault(link.file.name, link)  # each release repeats the alias wheels

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["size"] = _size

    def render(page: str, template: str, **values: object) -> None:
        (folder / page).parent.mkdir(parents=True, exist_ok=True)
        (folder / page).write_text(environment.get_template(template).render(values), "utf-8")

    projects = sorted({link.project for link in packages.values() if link.project})
    render("simple/index.html", "projects.html", projects=projects)
    for project in projects:
        own = [link for link in packages.values() if link.project == project]
        render(f"simple/{project}/index.html", "links.html", name=project, links=own, root="../../")
    render("wheels/index.html", "links.html", name="oneflash", links=packages.values(), root="../")

    for asset in ("site.css", "site.js"):
        shutil.copyfile(TEMPLATES / asset, folder / asset)
    if chart.exists():
        shutil.copyfile(chart, folder / chart.name)
    wheels = [
        (platform, link)
        for platform in PLATFORMS
        for link in (links[0] if links else [])
        if link.file.name.endswith(f"-{platform.wheel_tag}.whl")
    ]
    render(
        "index.html",
        "landing.html",
        root=root,
        releases=list(zip(releases, links)),
        wheels=wheels,
        platforms=PLATFORMS,
        architectures=ARCHITECTURES,
        chart=chart.name if chart.exists() else None,
    )

"""The site, from folders and from a stand-in for GitHub's API."""

import hashlib
import http.server
import json
import shlex
from urllib.parse import unquote, urldefrag

import pytest
from pages import Page

from release import catalogue, site
from release.__main__ import main
from release.process import ReleaseError

URL = "https://example.test/oneflash"
ALIAS = "flash_attn-2.8.3-py3-none-any.whl"
MARKUP = """<marquee onstart="x()">'&amp;{{ 7 * 7 }}"""


def wheel(version, tag="win_amd64"):
    return f"oneflash-{version}-py3-none-{tag}.whl"


def write(folder, *words):
    main(["site", str(folder), *map(str, words), "--url", URL])
    return Page(folder / "index.html")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_link_leads_to_a_file_with_its_hash(tmp_path, make_dist):
    nightly = "0.2.0.dev202601020304+g1234abcd"
    others = (ALIAS, "oneflash-0.1.0.tar.gz", "oneflash-sdk-0.1.0-linux-x86_64.tar.gz")
    folder = tmp_path / "site"
    write(
        folder,
        make_dist("0.1.0", wheel("0.1.0"), *others),
        make_dist(nightly, wheel(nightly), ALIAS),
    )
    assert Page(folder / "simple/index.html").links == ["flash-attn/", "oneflash/"]
    for page, count in {"simple/oneflash": 3, "simple/flash-attn": 1, "wheels": 4}.items():
        links = Page(folder / page / "index.html").links
        assert len(links) == count
        for path, fragment in map(urldefrag, links):
            content = (folder / page / unquote(path)).read_bytes()
            assert fragment == f"sha256={hashlib.sha256(content).hexdigest()}"


def test_the_install_line_is_of_the_newest_release_that_is_no_nightly(tmp_path, make_dist):
    versions = ("0.9.0", "0.10.0", "0.11.0.dev1")
    page = write(tmp_path / "site", *(make_dist(each, wheel(each)) for each in versions))
    assert shlex.split(page.commands[0])[2].startswith(f"{URL}/files/0.10.0/{wheel('0.10.0')}#sha")
    assert wheel("0.9.0") in page.texts
    assert "download" not in page.text


def test_markup_stays_text(tmp_path, make_dist):
    hostile = f"oneflash-1-py3-none-{MARKUP}$(id)`id`-win_amd64.whl"
    page = write(tmp_path / "site", make_dist("1", hostile, MARKUP, notes=f"Notes {MARKUP}"))
    assert {hostile, MARKUP, f"Notes {MARKUP}"} <= set(page.texts)
    for path in (tmp_path / "site").rglob("index.html"):
        assert "marquee" not in Page(path).tags
        assert "onstart" not in Page(path).attributes
    assert len(shlex.split(page.commands[0])) == 3
    assert not set(page.commands[0]) & set("$`'<>&")


def test_the_speed_chart_is_shown(tmp_path):
    (tmp_path / "speed.svg").write_text("<svg/>")
    site.write([], URL, tmp_path / "site", chart=tmp_path / "speed.svg")
    assert "speed.svg" in Page(tmp_path / "site/index.html").links
    assert (tmp_path / "site/speed.svg").read_text() == "<svg/>"


@pytest.mark.parametrize("url", ["javascript:x()", "example.test", ""])
def test_a_url_must_be_http(tmp_path, url):
    with pytest.raises(ReleaseError, match="must start with http"):
        site.write([], url, tmp_path)


def test_a_failure_leaves_the_previous_site(tmp_path, make_dist, monkeypatch):
    folder, second = tmp_path / "site", make_dist("2", wheel("2"))
    write(folder, make_dist("1", wheel("1")))
    before = snapshot(folder)
    with monkeypatch.context() as patch:
        patch.setattr(site, "_size", lambda count: 1 / 0)  # after the index has been written
        with pytest.raises(ZeroDivisionError):
            write(folder, second)
    assert snapshot(folder) == before
    (second / wheel("2")).write_text("changed")
    with pytest.raises(ReleaseError, match="does not match SHA256SUMS"):
        write(folder, second)
    assert snapshot(folder) == before


@pytest.fixture
def github(serve, monkeypatch):
    """`pages` is the bodies of the API's pages. None stands for a server error."""

    class Handler(http.server.BaseHTTPRequestHandler):
        pages = ()

        def do_GET(self):
            link, is_api = "", self.path.startswith("/repos/an/example/releases?")
            if is_api:
                number = int(self.path.partition("&page=")[2] or 0)
                body = self.pages[number]
                if number + 1 < len(self.pages):
                    link = f'<{url}/repos/an/example/releases?a=b&page={number + 1}>; rel="next"'
            else:
                body = f"{'0' * 64}  {wheel(self.path.split('/')[1])}\n"
            token_is_right = self.headers["Authorization"] == ("Bearer test" if is_api else None)
            self.send_response(200 if body is not None and token_is_right else 500)
            self.send_header("Link", link)
            self.end_headers()
            self.wfile.write((body or "").encode())

        @staticmethod
        def release(version, count=None, **fields):
            assets = [
                {"name": name, "size": 2_500_000, "browser_download_url": f"{url}/{version}/{name}"}
                for name in (wheel(version), "SHA256SUMS")
            ]
            if count is not None:
                assets[0]["download_count"] = count
            return {"tag_name": f"v{version}", "body": None, "assets": assets, **fields}

    url = serve(Handler)
    monkeypatch.setenv("GITHUB_API_URL", url)
    monkeypatch.setenv("GITHUB_REPOSITORY", "an/example")
    monkeypatch.setenv("GH_TOKEN", "test")
    return Handler


def test_paged_releases_and_their_download_counts(tmp_path, github):
    unlisted = [
        github.release("9", draft=True),
        github.release("8", assets=[]),
        github.release("x"),
    ]
    pages = [
        [github.release("3", 1234), *unlisted],
        [],
        [github.release("2"), github.release("1", 0)],
    ]
    github.pages = [json.dumps(page) for page in pages]
    assert [str(release.version) for release in catalogue.from_github()] == ["3", "2", "1"]
    page = write(tmp_path / "site", "--github")
    assert {"2.5 MB, 1,234 downloads", "2.5 MB, 0 downloads"} <= set(page.texts)
    assert page.text.count("download") == 2
    assert page.commands[0].endswith(f'/3/{wheel("3")}#sha256={"0" * 64}"')


@pytest.mark.parametrize("body", ["[]", ""])
def test_no_releases(tmp_path, github, body):
    github.pages = [body]
    assert "There is no release yet." in write(tmp_path / "site", "--github").texts


def test_a_failing_page_gives_no_partial_site(tmp_path, github):
    github.pages = [json.dumps([github.release("2")]), None]
    with pytest.raises(ReleaseError, match="500"):
        write(tmp_path / "site", "--github")
    assert not (tmp_path / "site").exists()

"""Tests marked `release` try the folder that ONEFLASH_DIST names, and are skipped without one."""

import functools
import http.server
import os
import threading
from pathlib import Path

import pytest

from release import inventory

for module in ("elftools", "jinja2", "pefile", "uv"):
    pytest.importorskip(module)


def pytest_runtest_setup(item):
    if item.get_closest_marker("release") and not os.environ.get("ONEFLASH_DIST"):
        pytest.skip("`make release` runs it")


@pytest.fixture(scope="session")
def dist():
    return Path(os.environ["ONEFLASH_DIST"]).resolve()


@pytest.fixture
def make_dist(tmp_path):
    """Makes the folder of a release whose files hold only their own names."""

    def make(version, *names, notes="", kernel_filter=""):
        folder = tmp_path / f"dist-{version}"
        folder.mkdir()
        for name in names:
            (folder / name).write_text(name)
        manifest = {"version": version, "commit": "c0ffee", "date": "2026-01-02", "notes": notes}
        inventory.seal(folder, {**manifest, "kernel_filter": kernel_filter})
        return folder

    return make


@pytest.fixture
def serve():
    """Serves a folder, or a request handler's answers, on loopback. Returns the URL."""
    servers = []

    def start(handler):
        if isinstance(handler, Path):
            handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=handler)
        servers.append(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()

"""Against a server on this machine. No test asks a publisher for anything."""

import gzip
import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from habitat_sdb.configs.data import DataConfig
from habitat_sdb.data import fetching
from habitat_sdb.data.fetching import Collection, Download
from habitat_sdb.data.folder import open_data

CONTENT = bytes(range(256)) * 400


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Range"]))
        if self.server.refusals:
            self.send_response(self.server.refusals.pop(0))
            self.send_header("Retry-After", "0")
            self.end_headers()
            return
        start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and self.server.ranges else 0
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(self.server.content) - start))
        self.end_headers()
        self.wfile.write(self.server.content[start : self.server.cut][: self.server.most])

    def log_message(self, *_):
        pass


@pytest.fixture
def publisher(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.asked, server.content, server.cut, server.ranges = [], CONTENT, None, True
        server.refusals = []
        server.most = None
        server.url = f"http://127.0.0.1:{server.server_port}"
        checksum = "git:" + hashlib.sha1(b"blob 102400\0" + CONTENT).hexdigest()
        files = [Download("connectivity/a.json", f"{server.url}/a.json", checksum)]
        known = {"graphs": Collection("Be kind.", files), "soon": Collection("Too.", by_hand="Put it in {root}.")}
        monkeypatch.setattr(fetching, "catalogue", lambda: known)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("ranges", [True, False])
def test_terms_come_first_and_a_broken_download_carries_on(publisher, cli, tmp_path, ranges):
    command, file = ["data", "fetch", "soon", "--data", tmp_path], tmp_path / "connectivity" / "a.json"
    status, out, _ = cli(*command)
    assert status == 1 and "Be kind." in out and not publisher.asked
    publisher.cut, publisher.ranges = 40_000, ranges
    assert cli(*command, "--accept-terms")[0] == 1 and not file.exists()
    publisher.cut = None
    status, out, _ = cli(*command, "--accept-terms", "--mirror", publisher.url)
    assert status == 0 and file.read_bytes() == CONTENT and f"Put it in {tmp_path}." in out
    assert publisher.asked[-1] == (f"/127.0.0.1:{publisher.server_port}/a.json", "bytes=32768-")
    publisher.asked.clear()
    assert cli(*command, "--accept-terms")[0] == 0 and not publisher.asked


def test_a_busy_server_is_asked_again_and_one_lost_file_does_not_stop_the_rest(publisher, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "_RETRY", fetching._RETRY.new(backoff_factor=0))
    fetching.catalogue()["graphs"].files.insert(0, Download("connectivity/lost.json", f"{publisher.url}/lost.json"))
    publisher.refusals = [404, 429, 503]
    publisher.most = 40_000
    status, _, err = cli("data", "fetch", "soon", "--accept-terms", "--data", tmp_path)
    assert status == 1 and "lost.json (404)" in err
    assert (tmp_path / "connectivity" / "a.json").read_bytes() == CONTENT


def test_a_wrong_file_is_never_kept_and_the_users_own_never_replaced(publisher, cli, tmp_path):
    command, file = (
        ["data", "fetch", "soon", "--accept-terms", "--data", tmp_path],
        tmp_path / "connectivity" / "a.json",
    )
    publisher.content = CONTENT[::-1]
    assert "checksum is wrong" in cli(*command)[2] and not list(file.parent.iterdir())
    file.write_text("mine")
    assert "is not the published file" in cli(*command)[2] and file.read_text() == "mine"


def test_the_catalogues_checksums_are_those_of_the_real_files(real_root, tmp_path):
    known = fetching.catalogue()
    for download in [*known["graphs"].files, *known["r2r"].files, *known["labels"].files]:
        path = real_root / download.path
        if not path.exists():
            (path := tmp_path / path.name).write_bytes(
                gzip.decompress((real_root / f"{download.path}.gz").read_bytes())
            )
        assert download.checksum and fetching.is_as_published(path, download), download.path


def test_check_names_every_bad_file_at_once(cli, tmp_path):
    demo = open_data(DataConfig(), "demo").roots[0]
    shutil.copytree(demo, root := tmp_path / "data")
    scenes = (root / "scene_datasets" / "demo").rename(root / "scene_datasets" / "stand_ins")
    command = ["data", "check", "duet_sdb_reverie_small", "--data", root]
    status, out, _ = cli(*command)
    assert status == 0 and "in 32 houses" in out
    (scenes / "demo03" / "demo03.objects.glb").unlink()
    for file in (scenes / "demo05" / "demo05.objects.glb", root / "connectivity" / "demo07_connectivity.json"):
        file.write_bytes(file.read_bytes()[:-50])
    (root / "datasets" / "reverie" / "REVERIE_val_unseen.json").write_text('[{"scan": 3}]')
    status, out, _ = cli(*command)
    assert status == 1 and len(out.splitlines()) == 4
    assert all(name in out for name in ("demo03.objects", "demo05.objects", "demo07_conn", "REVERIE_val_unseen"))

import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gridsight import GridsightError, InputError
from gridsight.checkpoint import download
from gridsight.checkpoint.download import locate_weights

_packed = io.BytesIO()
with zipfile.ZipFile(_packed, "w") as _archive:
    _archive.writestr("archive/data.pkl", bytes(1000))
WEIGHTS = _packed.getvalue()
BODIES = {"/yolov5s.pt": WEIGHTS, "/yolov5m.pt": WEIGHTS[:500], "/yolov5l.pt": b"<html>Please log in</html>"}


@pytest.fixture(autouse=True)
def requests(monkeypatch, tmp_path):
    """The paths that a loopback server, standing in for the release, was asked for."""
    asked = []

    class Release(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path in BODIES else 404)
            self.send_header("Content-Length", str(len(WEIGHTS)))
            self.end_headers()
            self.wfile.write(BODIES.get(self.path, b""))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Release) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(download, "RELEASE_URL", f"{url}/not-the-mirror")
        monkeypatch.setenv(download.MIRROR_VARIABLE, f"{url}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("GRIDSIGHT_CACHE", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield asked
        server.shutdown()


def test_an_official_name_is_fetched_once_into_the_cache(requests, tmp_path, capsys):
    assert (
        locate_weights("yolov5s.pt") == locate_weights("yolov5s.pt") == tmp_path / "cache/weights/yolov5s.pt"
    )
    assert locate_weights("yolov5s.pt").read_bytes() == WEIGHTS
    assert requests == ["/yolov5s.pt"]
    assert capsys.readouterr().err.count("GPL") == 1


def test_a_file_on_disk_comes_first(requests, tmp_path):
    (tmp_path / "yolov5s.pt").write_bytes(b"mine")
    assert locate_weights("yolov5s.pt").read_bytes() == b"mine"
    assert not requests


@pytest.mark.parametrize(
    "name", ["best.pt", "runs/yolov5s.pt", "./yolov5s.pt", "yolov5s-seg.pt", "yolov5q.pt"]
)
def test_nothing_else_is_fetched(requests, name):
    with pytest.raises(InputError, match="no such file"):
        locate_weights(name)
    assert not requests


@pytest.mark.parametrize(
    ("name", "cause"), [("yolov5m.pt", "incomplete"), ("yolov5l.pt", "damaged"), ("yolov5x.pt", "404")]
)
def test_a_failed_download_leaves_nothing(tmp_path, name, cause):
    with pytest.raises(GridsightError, match=cause):
        locate_weights(name)
    assert not list((tmp_path / "cache/weights").iterdir())

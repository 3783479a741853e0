import dataclasses
import hashlib
import http.server
import os
import threading
import time

import pytest

from fljax.data import load_dataset
from fljax.data.downloads import Remote
from fljax.data.images import cifar
from fljax.errors import InputError
from tests.data.support import CIFAR10, noted, tarred, write

ARCHIVE = tarred(CIFAR10)
WHOLE = (200, len(ARCHIVE), ARCHIVE)
FAULTS = {
    "dropped": ((200, len(ARCHIVE), ARCHIVE[:999]), "could not be downloaded"),
    "truncated": ((200, 999, ARCHIVE[:999]), "refused"),
    "wrong": ((200, len(ARCHIVE), ARCHIVE[::-1]), "refused"),
    "too long": ((200, 2 * len(ARCHIVE), 2 * ARCHIVE), "refused"),
    "not found": ((404, 0, b""), "404"),
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        status, length, body = self.server.answers.pop(0)
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """Keep the test's output clean."""


@pytest.fixture
def server(monkeypatch):
    """A loopback server that gives its `answers` in turn, and is the address of a small edition of CIFAR-10."""
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.paths, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        remote = Remote(f"{server.url}/cifar-10-binary.tar.gz", len(ARCHIVE), hashlib.sha256(ARCHIVE).hexdigest())
        monkeypatch.setitem(cifar.VERSIONS, "cifar10", dataclasses.replace(cifar.VERSIONS["cifar10"], remote=remote))
        monkeypatch.setenv("FLJAX_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def cached_files(tmp_path):
    return sorted(path for path in (tmp_path / "cache").rglob("*") if path.is_file())


def digest(**settings):
    return noted(load_dataset, "cifar10", **settings)[0].digest


def test_a_download_is_retried_and_then_serves_offline(server, monkeypatch, capsys):
    server.answers = [FAULTS["dropped"][0], FAULTS["wrong"][0], WHOLE]
    downloaded = digest()
    printed = capsys.readouterr()
    assert "100%" in printed.err and not printed.out
    monkeypatch.setenv("FLJAX_OFFLINE", "1")
    assert digest() == downloaded and len(server.paths) == 3


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_download_is_refused_and_leaves_nothing(fault, server, tmp_path):
    answer, cause = FAULTS[fault]
    server.answers = [answer] * 3
    with pytest.raises(InputError, match=f"{cause}.* Put these files"):
        digest()
    assert not server.answers and not cached_files(tmp_path)


def test_a_mirror_takes_the_place_of_the_address(server, monkeypatch, tmp_path):
    monkeypatch.setenv("FLJAX_MIRROR", f"{server.url}/mirror/")
    server.answers = [WHOLE]
    _, notes = noted(load_dataset, "cifar10", root=tmp_path / "misspelt")
    assert server.paths == ["/mirror/cifar10/cifar-10-binary.tar.gz"] and "misspelt, so a downloaded copy" in notes


def test_offline_nothing_is_requested_and_the_message_says_what_to_put_where(server, monkeypatch, tmp_path):
    monkeypatch.setenv("FLJAX_OFFLINE", "1")
    monkeypatch.setenv("FLJAX_DATA_DIR", str(tmp_path))
    with pytest.raises(InputError, match=f"in {tmp_path / 'cifar10'}:\n  {server.url}/cifar-10-binary.tar.gz"):
        digest()
    write(tmp_path, {"cifar10/cifar-10-binary.tar.gz": ARCHIVE})
    assert digest() and not server.paths


def test_a_damaged_cache_is_made_again(server, tmp_path):
    server.answers = [WHOLE, WHOLE]
    first = digest()
    for path in cached_files(tmp_path):
        path.write_bytes(path.read_bytes()[:900] + bytes(9) + path.read_bytes()[909:])
    assert digest() == first and not server.answers


def test_the_cache_is_used_but_never_masks_an_edit(tmp_path, monkeypatch):
    first = digest(root=write(tmp_path, CIFAR10))
    with monkeypatch.context() as patch:
        patch.setattr(cifar, "_decode", lambda *_: pytest.fail("decoded again"))
        assert digest(root=tmp_path) == first
    path = tmp_path / "cifar-10-batches-bin" / "test_batch.bin"
    before = path.stat()
    path.write_bytes(b"\7" + path.read_bytes()[1:])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digest(root=tmp_path) != first


def test_root_comes_before_the_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FLJAX_DATA_DIR", str(write(tmp_path / "data", dict.fromkeys(CIFAR10, bytes(3073)))))
    data, _ = noted(load_dataset, "cifar10", root=write(tmp_path / "root", CIFAR10))
    assert (len(data.x_train), len(noted(load_dataset, "cifar10")[0].x_train)) == (10, 5)


def test_local_files_load_when_the_cache_cannot_be_written(tmp_path):
    _, notes = noted(load_dataset, "cifar10", root=write(tmp_path, CIFAR10 | {"cache": b"a file"}))
    assert "cannot be cached" in notes

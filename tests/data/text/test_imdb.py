import hashlib

import pytest

from fljax.data import describe_dataset, load_dataset
from fljax.data.downloads import Remote
from fljax.data.text import imdb
from fljax.errors import InputError
from tests.data.support import noted, tarred, write
from tests.data.test_downloads import server  # noqa: F401

FILES = {
    "aclImdb/README": b"not a review",
    "aclImdb/train/pos/0_9.txt": b"Fine.<br /><br />Very fine",
    "aclImdb/train/pos/._0_9.txt": b"\0\5\26\7\xff",
    "aclImdb/train/neg/0_1.txt": "Très dull".encode(),
    "aclImdb/train/unsup/0_0.txt": b"no class",
    "aclImdb/test/pos/0_8.txt": b"fine class",
    "aclImdb/test/neg/0_2.txt": b"dull",
}
ARCHIVE = tarred(FILES)


def test_downloaded_packed_and_extracted_copies_agree(server, monkeypatch, tmp_path):  # noqa: F811
    remote = Remote(f"{server.url}/aclImdb_v1.tar.gz", len(ARCHIVE), hashlib.sha256(ARCHIVE).hexdigest())
    monkeypatch.setattr(imdb, "REMOTE", remote)
    server.answers = [(200, len(ARCHIVE), ARCHIVE)]
    data, notes = noted(load_dataset, "imdb")
    assert data.show(data.x_train) == ["très dull", "fine . very fine"]
    assert data.show(data.x_test) == ["dull", "fine [UNK]"]
    assert (data.y_train.tolist(), data.class_names) == ([0, 1], ("neg", "pos"))
    assert "not the published 25,000" in notes
    for root in write(tmp_path / "packed", {remote.name: ARCHIVE}), write(tmp_path / "extracted", FILES):
        assert noted(load_dataset, "imdb", root=root)[0].digest == data.digest
    assert len(server.paths) == 1


def test_without_a_download_the_message_says_where_to_put_the_file(tmp_path):
    with pytest.raises(InputError, match=rf"(?s)Put these files, as they are, in {tmp_path}.*aclImdb_v1\.tar\.gz"):
        load_dataset("imdb", root=tmp_path)


@pytest.mark.parametrize("content", [ARCHIVE[:150], b"<html>", tarred({"README": b""})])
def test_a_bad_archive_is_refused(tmp_path, content):
    with pytest.raises(InputError, match=r"cannot read .* as IMDb's reviews|must hold reviews"):
        load_dataset("imdb", root=write(tmp_path, {"aclImdb_v1.tar.gz": content}))


def test_it_is_described_without_its_files():
    info = describe_dataset("imdb")
    assert (info.kind, info.input_shape, info.vocab_size, info.num_train) == ("text", (256,), 10_000, 25_000)

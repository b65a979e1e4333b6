import gzip
import hashlib
import struct
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pooch
import pytest

from tracer import datasets
from tracer.datasets import DatasetError, mnist

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
generator = np.random.default_rng(0)
ARRAYS = {
    IMAGES: generator.integers(256, size=(5, 28, 28), dtype=np.uint8),
    LABELS: np.array([5, 0, 4, 1, 9], np.uint8),
    "t10k-images-idx3-ubyte": generator.integers(256, size=(3, 28, 28), dtype=np.uint8),
    "t10k-labels-idx1-ubyte": np.array([7, 2, 1], np.uint8),
}


def header(*shape, element_type=0x08):
    return struct.pack(f">HBB{len(shape)}I", 0, element_type, len(shape), *shape)


PLAIN = {name: header(*array.shape) + array.tobytes() for name, array in ARRAYS.items()}
PACKED = {name: gzip.compress(content) for name, content in PLAIN.items()}


def assert_is_the_sample(dataset):
    for loaded, expected in zip([*dataset.train, *dataset.test], ARRAYS.values(), strict=True):
        np.testing.assert_array_equal(loaded, expected, strict=True)
        assert loaded.flags.writeable


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.removeprefix("/").removesuffix(".gz")
        self.server.requested.append(name)
        status, length, body = self.server.faults.get(name, (200, len(PACKED[name]), PACKED[name]))
        self.send_response(status)
        if length is not None:
            self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        """Keep requests out of the test's output."""


@pytest.fixture(autouse=True)
def mirror(monkeypatch, tmp_path):
    """A server on loopback that stands in for the mirror in every test, and an empty cache."""
    with HTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.requested, server.faults, server.cache = [], {}, tmp_path / "cache"
        checksums = {name: hashlib.sha256(data).hexdigest() for name, data in PACKED.items()}
        monkeypatch.setattr(datasets, "_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(datasets, "_ARCHIVE_SHA256", checksums)
        monkeypatch.setattr(pooch, "os_cache", lambda project: server.cache)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("MNIST_DIR", raising=False)

        thread = threading.Thread(target=server.serve_forever, args=[0.005])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my données"
    folder.mkdir()
    for name, content in PLAIN.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("separator", ["-idx", ".idx"])
@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("contents", [PLAIN, PACKED], ids=["plain", "gzipped"])
def test_any_spelling_with_any_packing(tmp_path, separator, suffix, contents):
    for name, content in contents.items():
        (tmp_path / (name.replace("-idx", separator) + suffix)).write_bytes(content)
    assert_is_the_sample(mnist(tmp_path))


def test_a_folder_with_a_files_name_is_passed_over(folder):
    (folder / IMAGES).rename(folder / "train-images.idx3-ubyte")
    (folder / IMAGES).mkdir()
    assert_is_the_sample(mnist(str(folder)))


def test_the_environment_names_the_folder(folder, mirror, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.setenv("MNIST_DIR", f"~/{folder.name}")
    assert_is_the_sample(mnist())
    assert mirror.requested == []


def test_the_argument_wins_over_the_environment(folder, monkeypatch):
    monkeypatch.setenv("MNIST_DIR", str(folder / "elsewhere"))
    assert_is_the_sample(mnist(folder))


def test_what_is_missing_is_named_and_not_downloaded(folder, mirror):
    with pytest.raises(FileNotFoundError, match="elsewhere is not a folder"):
        mnist(folder / "elsewhere")
    (folder / LABELS).unlink()
    with pytest.raises(FileNotFoundError, match=LABELS):
        mnist(folder)
    assert mirror.requested == []


BAD_FILES = {
    "empty": (IMAGES, b"", "header of 16 bytes, got 0"),
    "cut in the header": (IMAGES, PLAIN[IMAGES][:10], "header of 16 bytes, got 10"),
    "cut in the body": (IMAGES, PLAIN[IMAGES][:-1], "3920 bytes .* only 3919"),
    "too long": (LABELS, PLAIN[LABELS] + b"\n", "5 bytes .* got more"),
    "a web page": (IMAGES, b"<!DOCTYPE html><title>403</title>", "got b'<!DO'"),
    "images for labels": (LABELS, PLAIN[IMAGES], "start with"),
    "floats": (LABELS, header(5, element_type=0x0D) + bytes(20), "start with"),
    "other images": (IMAGES, header(5, 32, 32) + bytes(5120), r"\(28, 28\), got \(32, 32\)"),
    "no examples": (LABELS, header(0), "header for 0"),
    "a huge count": (IMAGES, header(2**32 - 1, 28, 28), "header for 4294967295"),
    "a letter's label": (LABELS, header(5) + bytes([1, 2, 10, 3, 4]), "got 10 at 2"),
    "too few labels": (LABELS, header(4) + bytes(4), "5 images, but .* 4 labels"),
    "cut archive": (IMAGES, PACKED[IMAGES][:2000], "truncated or damaged"),
    "archive without its end": (IMAGES, PACKED[IMAGES][:-4], "truncated or damaged"),
    "wrong checksum": (IMAGES, PACKED[IMAGES][:-8] + bytes(8), "truncated or damaged"),
    "garbled archive": (IMAGES, PACKED[IMAGES][:10] + b"\xff" * 99, "truncated or damaged"),
    "packed twice": (IMAGES, gzip.compress(PACKED[IMAGES]), "start with"),
}


@pytest.mark.parametrize(("name", "content", "fault"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(folder, name, content, fault):
    (folder / name).write_bytes(content)
    with pytest.raises(DatasetError, match=fault) as caught:
        mnist(folder)
    assert str(folder / name) in str(caught.value)


@pytest.mark.parametrize("count", [5, 2**31])
def test_an_archive_of_a_gigabyte_of_zeros_is_not_inflated(folder, count):
    megabyte = gzip.compress(bytes(2**20))
    (folder / IMAGES).write_bytes(gzip.compress(header(count, 28, 28)) + megabyte * 1024)
    tracemalloc.start()
    try:
        with pytest.raises(DatasetError, match=IMAGES):
            mnist(folder)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**22


def test_downloads_once(mirror):
    assert_is_the_sample(mnist())
    assert_is_the_sample(mnist())
    assert mirror.requested == list(ARRAYS)


BAD_REPLIES = {
    "not found": (404, 0, b""),
    "cut short": (200, len(PACKED[LABELS]), PACKED[LABELS][:9]),
    "cut short with no length": (200, None, PACKED[LABELS][:9]),
    "other content": (200, None, gzip.compress(header(5) + bytes(5))),
}


@pytest.mark.parametrize("reply", BAD_REPLIES.values(), ids=BAD_REPLIES)
def test_a_failed_download_leaves_nothing_and_the_next_resumes(mirror, reply):
    mirror.faults[LABELS] = reply
    with pytest.raises(OSError, match=f"(?s){LABELS}.*MNIST_DIR"):
        mnist()
    assert [path.name for path in mirror.cache.rglob("*") if path.is_file()] == [f"{IMAGES}.gz"]

    mirror.faults.clear()
    assert_is_the_sample(mnist())
    assert mirror.requested.count(IMAGES) == 1


def test_a_damaged_file_in_the_cache_is_downloaded_again(mirror):
    mnist()
    (cached,) = mirror.cache.rglob(f"{IMAGES}.gz")
    cached.write_bytes(PACKED[IMAGES][:100])
    assert_is_the_sample(mnist())
    assert mirror.requested == [*ARRAYS, IMAGES]


def test_the_real_data(mnist_dir):
    train, test = mnist(mnist_dir)
    assert train.images.shape == (60_000, 28, 28)
    assert test.images.shape == (10_000, 28, 28)
    assert train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert test.labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert train.images.mean() / 255 == pytest.approx(0.1307, abs=1e-4)

"""Standard data sets, as NumPy arrays."""

import gzip
import math
import os
import struct
import sys
import zlib
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

__all__ = ["Dataset", "DatasetError", "Split", "mnist"]

_MIRROR = "https://storage.googleapis.com/cvdf-datasets/mnist/"
_ARCHIVE_SHA256 = {
    "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
_GZIP_MAGIC = b"\x1f\x8b"
_IDX_UNSIGNED_BYTE = 0x08
_IMAGE_SHAPE = (28, 28)
# The size of the training set. It bounds what a damaged header can make us allocate or inflate.
_MOST_EXAMPLES = 60_000


class DatasetError(ValueError):
    """A file does not hold what its name promises."""


class Split(NamedTuple):
    """A split has images and their labels, in the same order."""

    images: NDArray[np.uint8]
    labels: NDArray[np.uint8]


class Dataset(NamedTuple):
    """A data set has the examples to train on, and those to judge the result by."""

    train: Split
    test: Split


def mnist(folder: str | os.PathLike[str] | None = None) -> Dataset:
    """Load MNIST's handwritten digits: 60,000 to train on and 10,000 to test with.

        (train_images, train_labels), (test_images, test_labels) = mnist()

    Images are `uint8[n, 28, 28]`, from 0 (paper) to 255 (ink); labels are `uint8[n]`.

    The four IDX files are read from `folder`, or else from the one that the environment variable
    `MNIST_DIR` names. They may be gzipped or plain, and spelt `train-images-idx3-ubyte` or
    `train-images.idx3-ubyte`. With no folder named, they are downloaded once (11 MB) to the
    user's cache.
    """
    folder = folder or os.environ.get("MNIST_DIR")
    source = Path(folder).expanduser() if folder else _download()
    return Dataset(_read_split(source, "train"), _read_split(source, "t10k"))


def _download() -> Path:
    """Return the folder of the cached archives, after downloading any that are missing or bad."""
    import pooch  # It takes longer to import than all of tracer.

    cache = Path(pooch.os_cache("tracer")) / "datasets" / "mnist"
    for name, checksum in _ARCHIVE_SHA256.items():
        archive = f"{name}.gz"
        try:
            # A download gets its name only once its checksum is right, and is checked at each use.
            pooch.retrieve(
                _MIRROR + archive, checksum, archive, cache, progressbar=sys.stderr.isatty()
            )
        except (OSError, ValueError) as error:
            raise OSError(
                f"Could not download {_MIRROR}{archive} to {cache}: {error}\n"
                "Try again, or put MNIST's four files in a folder and set MNIST_DIR to it."
            ) from error
    return cache


def _read_split(folder: Path, prefix: str) -> Split:
    """Read the images and labels whose files start with `prefix`, and check that they agree."""
    images_path = _find(folder, f"{prefix}-images-idx3-ubyte")
    labels_path = _find(folder, f"{prefix}-labels-idx1-ubyte")
    images = _read_idx(images_path, _IMAGE_SHAPE)
    labels = _read_idx(labels_path, ())

    if len(images) != len(labels):
        raise DatasetError(
            f"{images_path} holds {len(images)} images, but {labels_path} holds {len(labels)} "
            "labels. Take both files from the same copy of MNIST."
        )
    if labels.max() > 9:
        raise _bad_file(
            labels_path, f"expected labels from 0 to 9, got {labels.max()} at {labels.argmax()}"
        )
    return Split(images, labels)


def _find(folder: Path, name: str) -> Path:
    """Return the file in `folder` that has any of the usual spellings of `name`."""
    if not folder.is_dir():
        raise FileNotFoundError(
            f"Expected a folder with MNIST's four files, but {folder} is not a folder. "
            "Correct the argument or MNIST_DIR, or give neither to download the files."
        )
    spellings = [
        stem + suffix for stem in (name, name.replace("-idx", ".idx")) for suffix in ("", ".gz")
    ]
    for spelling in spellings:
        if (folder / spelling).is_file():
            return folder / spelling
    raise FileNotFoundError(
        f"Expected one of {', '.join(spellings)} in {folder}, but found none. "
        "Put the file there, or give no folder and unset MNIST_DIR to download it."
    )


def _read_idx(path: Path, example_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    with path.open("rb") as file:
        # The content decides, since browsers unpack a download and keep the ".gz" in its name.
        if not file.peek().startswith(_GZIP_MAGIC):
            return _parse_idx(file, path, example_shape)
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                return _parse_idx(unpacked, path, example_shape)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise _bad_file(path, f"its gzip data is truncated or damaged ({error})") from error


def _parse_idx(
    stream: BufferedIOBase, path: Path, example_shape: tuple[int, ...]
) -> NDArray[np.uint8]:
    """Read an IDX file of bytes, whose header must describe examples of this shape."""
    rank = 1 + len(example_shape)
    magic = bytes([0, 0, _IDX_UNSIGNED_BYTE, rank])
    layout = struct.Struct(f">4s{rank}I")

    header = stream.read(layout.size)
    if len(header) < layout.size:
        raise _bad_file(path, f"expected a header of {layout.size} bytes, got {len(header)}")
    found_magic, count, *found_shape = layout.unpack(header)
    if found_magic != magic:
        raise _bad_file(path, f"expected it to start with {magic!r}, got {found_magic!r}")
    if tuple(found_shape) != example_shape:
        raise _bad_file(path, f"expected images of shape {example_shape}, got {(*found_shape,)}")
    if not 0 < count <= _MOST_EXAMPLES:
        raise _bad_file(path, f"expected 1 to {_MOST_EXAMPLES} examples, got a header for {count}")

    size = count * math.prod(example_shape)
    # Asking for one byte too many shows any excess, and makes gzip verify its checksum.
    body = stream.read(size + 1)
    if len(body) != size:
        found = "more" if len(body) > size else f"only {len(body)}"
        raise _bad_file(path, f"expected {size} bytes for its {count} examples, got {found}")
    return np.frombuffer(body, np.uint8).reshape(count, *example_shape).copy()


def _bad_file(path: Path, fault: str) -> DatasetError:
    return DatasetError(
        f"{path} is not the MNIST file of that name: {fault}. Replace it with a fresh copy."
    )

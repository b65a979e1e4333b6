"""Saving and loading: the same bits, lasting names, whole files, and errors that name the leaf."""

import dataclasses
import enum
import errno
import functools
import json
import os
import resource
import signal
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tracer
import tracer.numpy as tnp
from tracer import CheckpointError, load, nn, optim, random, save, tree
from tracer.core.dtypes import SUPPORTED

VERSION_1 = Path(__file__).parent / "data" / "version-1.safetensors"


class Colour(enum.Enum):
    RED = 1


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def described(value):
    leaves, structure = tree.flatten(value)
    arrays = map(np.asarray, leaves)
    kinds = [(isinstance(x, tracer.Array) or type(x), getattr(x, "weak", None)) for x in leaves]
    return structure, kinds, [(x.dtype, x.shape, x.tobytes()) for x in arrays]


GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
TREES = {
    "dtypes": [tnp.asarray(np.arange(3).astype(dtype)) for dtype in SUPPORTED],
    "bits": np.uint32([0x7FC01234, 0x80000000, 1, 0xFF800000]).view(np.float32),
    "shapes": [np.zeros(()), tnp.zeros((0, 3)), np.zeros((2, 0), bool), tnp.ones((1, 1, 1))],
    "strides": [GRID.T, GRID[::-1, ::2], np.broadcast_to(GRID[0], (9, 6)), tnp.asarray(GRID).T],
    "numbers": [True, 7, 2**63, -0.0, np.float32(0.1), np.float64(2), np.bool_(True)],
    "weak": [tnp.asarray(2.0), tnp.asarray([1.0, 2.0]), tnp.asarray(2.0, np.float64)],
    "keys": {"a.b": 1, "a": {"b": 2}, "": OrderedDict({1: 3, "1": 4, 1.5: 5, (1, 5): 6})},
    "reserved": {"__metadata__": 1},
    "nothing": [None, {}],
}


@pytest.mark.parametrize("name", TREES)
def test_a_tree_comes_back_bit_for_bit(name, path):
    save(path, TREES[name])
    assert described(load(path, TREES[name])) == described(TREES[name])
    by_name = load(path)
    save(path, by_name)
    assert described(load(path)) == described(by_name)


def test_like_may_be_shapes_alone_and_the_file_knows_what_is_weak(path):
    saved = TREES["weak"]
    save(path, saved)
    for like in tracer.eval_shape(lambda: saved), [tnp.zeros(x.shape, x.dtype) for x in saved]:
        assert described(load(path, like)) == described(saved)


def test_a_number_in_like_takes_any_width_of_its_kind(path):
    save(path, [np.int32(3), np.float32(0.5)])
    assert described(load(path, [0, 0.0])) == described([3, 0.5])


def test_the_other_byte_order_is_saved_by_value(path):
    save(path, GRID.astype(">f4"))
    assert np.array_equal(load(path, GRID), GRID)


@pytest.mark.gpu
def test_leaves_go_to_the_devices_of_like(path):
    saved = [tracer.device_put(GRID, "gpu"), tnp.asarray(GRID)]
    save(path, saved)
    restored = load(path, saved[::-1])
    assert [x.device.platform for x in restored] == ["cpu", "gpu"]
    assert described(restored) == described(saved)


def test_loaded_arrays_outlive_the_file_and_can_be_donated(path):
    save(path, tnp.asarray(GRID))
    x = load(path, tnp.asarray(GRID))
    path.write_bytes(bytes(path.stat().st_size))
    assert np.array_equal(tracer.jit(lambda x: x + 1, donate_argnums=0)(x), GRID + 1)


def checkpoint():
    model = nn.Sequential(nn.Dense(2, 3, key=random.key(0)), nn.relu, nn.BatchNorm(3))
    optimisers = optim.adamw(0.1), optim.sgd(0.1, 0.9), optim.rmsprop(0.1)
    states = [optimiser.init(model.layers[0]) for optimiser in optimisers]
    odd = OrderedDict({"a.b": tnp.asarray(0.0), "é": 0.0, -1: 0, Colour.RED: 0, (1, "x"): False})
    return {"model": model, "states": states, "key": random.key(0), "step": 0, "odd": odd}


def test_every_release_opens_version_1():
    """Never write this file again. Each of its leaves is filled with its place in the tree."""
    like = checkpoint()
    restored = load(VERSION_1, like)
    assert described(restored)[:2] == described(like)[:2]
    for place, leaf in enumerate(tree.leaves(restored)):
        assert np.all(leaf == np.asarray(place).astype(np.asarray(leaf).dtype))


def test_names_are_paths(path):
    save(path, checkpoint())
    assert load(path).keys() > {
        "model.layers.0.weight",
        "model.layers.2.mean.value",
        "states.0.0.mu.bias",
        'odd.["a.b"]',
        "odd.RED",
        "step",
    }


def test_a_resumed_run_matches_bit_for_bit(path):
    optimiser = optim.adam(optim.cosine_decay_schedule(0.1, 9))

    @tracer.jit
    def step(w, state, key):
        key, other = random.split(key)
        updates, state = optimiser.update(w + random.normal(other, (3,), np.float32), state)
        return optim.apply_updates(w, updates), state, key

    w = tnp.ones(3, np.float32)
    start = w, optimiser.init(w), random.key(0)
    save(path, middle := step(*start))
    assert described(step(*load(path, start))) == described(step(*middle))


def test_a_file_from_elsewhere_loads_by_name_or_into_a_tree(path):
    safetensors.numpy.save_file({"fc.weight": GRID}, path, {"format": "pt"})
    assert described(load(path)) == described({"fc.weight": tnp.asarray(GRID)})
    assert described(load(path, {"fc": {"weight": GRID}})) == described({"fc": {"weight": GRID}})

    safetensors.numpy.save_file({"half": GRID.astype(np.float16)}, path)
    with pytest.raises(CheckpointError, match="`half` as F16"):
        load(path)


@pytest.mark.parametrize(
    ("notes", "message"),
    [
        (json.dumps({"version": 3}), "format version 3.*\nUpgrade"),
        ("[]", "damaged metadata"),
        (json.dumps({"version": 2, "weak": [], "static": 1, "orders": {}}), "damaged metadata"),
    ],
)
def test_an_unknown_format_is_refused(notes, message, path):
    safetensors.numpy.save_file({"w": GRID}, path, {"tracer": notes})
    with pytest.raises(CheckpointError, match=message):
        load(path)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": GRID.T, "n": 0}, r"`w` is f32\[4,6\] in the file, and f32\[6,4\] in `like`"),
        ({"w": np.zeros((4, 6)), "n": 0}, r"`w` is f32\[4,6\] in the file, and f64\[4,6\]"),
        ({"w": GRID, "n": 0.0}, r"`n` is i64\[\] in the file"),
        ({"w": GRID}, "it has `n`, which `like` lacks"),
        ({"w": GRID, "n": 0, "b": [1]}, "it lacks `b.0`"),
        ([0] * 9, "and 6 more"),
    ],
)
def test_another_model_is_told_by_its_leaf(like, message, path):
    save(path, {"w": GRID, "n": 3})
    with pytest.raises(CheckpointError, match=message):
        load(path, like)


class Holder(nn.Layer):
    def __init__(self, **attributes):
        self.weight = GRID
        vars(self).update(attributes)


@dataclasses.dataclass(frozen=True)
class Config:
    heads: int


@tree.register_dataclass
@dataclasses.dataclass
class Record:
    weight: np.ndarray
    heads: int = dataclasses.field(metadata={"static": True})


def attention(heads=2, **options):
    return nn.MultiHeadAttention(4, heads, key=random.key(0), **options)


def leaky(slope):
    return nn.Lambda(functools.partial(nn.leaky_relu, negative_slope=slope))


CHANGED_SETTINGS = [
    (attention, 2, 4, "`0.heads` is 2 in the file, and 4 in `like`"),
    (lambda x: attention(causal=x), False, True, "`0.causal` is False"),
    (lambda x: nn.Conv(1, 1, (2,), stride=x, key=random.key(0)), 1, 2, "`0.stride`"),
    (lambda kind: kind((2,)), nn.MaxPool, nn.AvgPool, "is MaxPool in the file, and AvgPool"),
    (nn.Sequential, nn.relu, np.tanh, "`0.layers.0.function` is relu in the file, and tanh"),
    (lambda n: nn.Sequential(*[nn.relu] * n), 1, 2, r"`0.layers.keys\(\)`"),
    (leaky, 0.1, 0.2, "negative_slope"),
    (lambda x: Holder(config=Config(x)), 2, 4, "`0.config.heads` is 2"),
    (lambda x: Holder(words=[*range(99), x]), "a", "b", "`0.words`.*checksum"),
    (lambda x: Record(GRID, x), 2, 4, "`0.static`"),
]


@pytest.mark.parametrize(("build", "saved", "other", "message"), CHANGED_SETTINGS)
def test_a_model_of_other_settings_is_refused(build, saved, other, message, path):
    save(path, [build(saved)])
    load(path, [build(saved)])
    like = [build(other)]
    with pytest.raises(CheckpointError, match=message):
        load(path, like)
    assert described(load(path, like, check_static=False)) == described(like)


@pytest.mark.parametrize(
    ("saved", "like"),
    [
        (attention(dropout=0.1), attention(dropout=0.3)),
        (nn.BatchNorm(2), nn.BatchNorm(2, momentum=0.5)),
        (Holder(old=1), Holder(new=2)),
        (Holder(x=[1, np.float32(0.5), {"a": 1, "b": 2}]), Holder(x=(1.0, 0.5, {"b": 2, "a": 1}))),
        (Holder(x=object(), f=lambda x: x), Holder(x=object(), f=lambda y: y)),
    ],
)
def test_settings_that_may_differ(saved, like, path):
    save(path, saved)
    assert described(load(path, like)) == described(like)


def test_a_dict_of_children_comes_back_in_its_saved_order(path):
    def build(keys):
        return Holder(parts={key: np.array(ord(key)) for key in keys})

    save(path, build("cab"))
    assert list(load(path, build("bca")).parts.items()) == [("c", 99), ("a", 97), ("b", 98)]
    save(path, load(path))  # Arrays by name, as from another library, have no order of their own.
    assert list(load(path, build("bca")).parts.items()) == [("b", 98), ("c", 99), ("a", 97)]


def test_a_file_cut_anywhere_names_the_first_leaf_lost(path):
    save(path, {"a": GRID[0], "b": GRID[1], "empty": GRID[:0]})
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        lost = len(whole) - size
        place = "the leaf `b`" if lost <= 24 else "the leaf `a`" if lost <= 48 else "its header"
        with pytest.raises(CheckpointError, match=f"cut off after {size} .*in {place}"):
            load(path)


@pytest.mark.parametrize(
    "contents",
    [b"PK\x03\x04" + bytes(99), b"some text, and no more", b"\x02" + bytes(7) + b"[]", bytes(99)],
)
def test_other_files_are_refused(contents, path):
    path.write_bytes(contents)
    with pytest.raises(CheckpointError, match="not a safetensors file"):
        load(path)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda path: save(path, {"name": "text"}), TypeError, "the leaf `name`"),
        (lambda path: save(path, [np.ones(1, np.float16)]), tracer.DTypeError, "the leaf `0`"),
        (lambda path: save(path, {object(): 1}), TypeError, "no spelling"),
        (lambda path: save(path, [OrderedDict({"RED": 1, Colour.RED: 2})]), ValueError, "`0.RED`"),
        (lambda path: save({"w": 1}, path), TypeError, "path first"),
        (lambda path: tracer.jit(lambda x: save(path, x))(1.0), TypeError, "outside `jit`"),
        (lambda path: save(path / "inner", 1), FileNotFoundError, "model.safetensors/inner'"),
        (lambda path: save(path.parent, 1), IsADirectoryError, "regular file"),
        (lambda path: load(path), FileNotFoundError, "model.safetensors"),
        (lambda path: load(path.parent), IsADirectoryError, "directory"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(call, error, message, path):
    with pytest.raises(error, match=message):
        call(path)
    assert not os.listdir(path.parent)


def test_links_and_permissions_survive(path):
    link, plain = path.with_name("latest"), path.with_name("plain")
    link.symlink_to(path.name)
    plain.touch()
    save(link, 1)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    save(link, 2)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, load(path, 0)) == (True, 0o640, 2)


def test_a_pipe_or_a_read_only_file_is_not_replaced(path, monkeypatch):
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(OSError, match="regular file"):
        save(pipe, 1)
    save(path, 1)
    monkeypatch.setattr(os, "access", lambda *_: False)  # No mode would stop root.
    with pytest.raises(PermissionError, match="read-only"):
        save(path, 2)
    assert pipe.is_fifo() and load(path, 0) == 1


def test_the_longest_name_can_be_saved(tmp_path):
    save(path := tmp_path / ("é" * 127), 1)
    assert load(path, 0) == 1


def test_a_write_that_finds_no_room_leaves_the_earlier_file_alone(path):
    save(path, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=path.name) as raised:
            save(path, np.zeros(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert (os.listdir(path.parent), load(path, 0)) == ([path.name], 1)


@pytest.mark.parametrize("moment", ["fchmod", "fsync", "replace"])
def test_ctrl_c_leaves_the_earlier_file_alone(moment, path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    save(path, 1)
    monkeypatch.setattr(os, moment, interrupt)
    with pytest.raises(KeyboardInterrupt):
        save(path, 2)
    assert (os.listdir(path.parent), load(path, 0)) == ([path.name], 1)


def test_a_kill_in_the_middle_of_a_write_leaves_the_earlier_file_whole(path):
    save(path, 1)
    program = """if True:
        import resource, signal, sys, numpy, safetensors.numpy, tracer
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        tracer.save(sys.argv[1], numpy.zeros(1000))
    """
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -signal.SIGXFSZ
    assert [part.stat().st_size for part in path.parent.glob(".*.tmp")] == [1000]
    assert load(path, 0) == 1

"""Whatever happens to the folder, a reader finds a whole entry or none."""

import errno
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tracer.backends.runtime import disk_cache as disk
from tracer.core import process

KEY, OTHER = "a" * 64, "a" * 63 + "b"


def test_an_entry_comes_back_and_is_private(cache_folder):
    disk.write(KEY, b"code")
    assert (disk.read(KEY), disk.read(OTHER)) == (b"code", None)
    assert [x.stat().st_mode & 0o077 for x in (cache_folder, *cache_folder.iterdir())] == [0, 0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"code", b"cede")),
        lambda path: path.with_stem(OTHER).replace(path),
        lambda path: path.chmod(0o666),
        lambda path: (path.unlink(), os.mkfifo(path, 0o600)),
    ],
    ids=["empty", "cut", "changed", "another's name", "writable by others", "a pipe"],
)
def test_a_damaged_entry_is_not_found_and_is_replaced(cache_folder, damage):
    disk.write(KEY, b"code")
    disk.write(OTHER, b"other")
    damage(cache_folder / f"{KEY}.code")
    assert disk.read(KEY) is None
    disk.write(KEY, b"code")
    assert disk.read(KEY) == b"code"


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_folder_that_is_not_private_is_left_alone(cache_folder, monkeypatch, is_ours):
    disk.write(KEY, b"code")
    if is_ours:
        cache_folder.chmod(0o770)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(RuntimeWarning, match="chmod 700") as warnings:
        disk.write(OTHER, b"other")
        assert disk.read(KEY) is None
    assert len(warnings) == len(os.listdir(cache_folder)) == 1


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("call", ["makedirs", "replace", "utime"])
def test_a_full_or_read_only_disk_loses_nothing(cache_folder, monkeypatch, call, code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    disk.write(KEY, b"code")
    monkeypatch.setattr(os, call, refuse)
    disk.write(KEY, b"code")
    assert disk.read(KEY) == b"code" and os.listdir(cache_folder) == [f"{KEY}.code"]


def test_the_entries_unused_for_longest_go_and_other_files_stay(cache_folder, monkeypatch):
    monkeypatch.setenv("TRACER_CACHE_MB", "1")  # The share of these keys holds three entries.
    disk.write(KEY, b"used")
    disk.write(OTHER, b"unused")
    (cache_folder / f"{KEY}.12ab.partial").write_bytes(b"of a killed writer")
    (cache_folder / "a.code").write_bytes(b"the user's")
    for path in cache_folder.iterdir():
        os.utime(path, (0, 0))
    disk.read(KEY)
    for digit, size in ("1", 1), ("2", 1), ("3", 100_000):
        disk.write("a" + digit * 63, bytes(size))
    assert sorted(name[:3] for name in os.listdir(cache_folder)) == ["a.c", "a11", "a22", "aaa"]
    assert disk.read(KEY) == b"used"


def test_writers_and_readers_at_once(cache_folder):
    def turn(number):
        disk.write(KEY, bytes([number]) * 200_000)
        return disk.read(KEY)

    with ThreadPoolExecutor(4) as executor:
        assert {(len(x), len(set(x))) for x in executor.map(turn, range(24))} == {(200_000, 1)}


def test_changing_a_source_changes_the_key_and_stops_a_running_process(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_SOURCE_FOLDERS", [str(tmp_path)])
    monkeypatch.setattr(process, "IMPORTED_AT", time.time_ns() + 10**15)
    (source := tmp_path / "passes" / "fuse.py").parent.mkdir()
    source.write_text("a = 1")
    first = disk._describe_compiler()
    source.write_text("a = 22")
    assert first and disk._describe_compiler() not in (None, first)
    monkeypatch.setattr(process, "IMPORTED_AT", source.stat().st_ctime_ns - 1)
    assert disk._describe_compiler() is None


def test_linked_sources_and_libraries_are_in_the_key(tmp_path, monkeypatch):
    for name in ("sources", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "sources" / "passes").symlink_to(tmp_path / "elsewhere")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(disk, "_SOURCE_FOLDERS", [str(tmp_path / "sources")])
    monkeypatch.setattr(disk, "_LIBRARIES", ["folding_library"])
    monkeypatch.setattr(process, "IMPORTED_AT", time.time_ns() + 10**15)
    digests = set()
    for size, name in enumerate(["folding_library.py", "elsewhere/fuse.py"] * 2):
        (tmp_path / name).write_text("#" * size)
        digests.add(disk._describe_compiler())
    assert len(digests) == 4


def test_a_process_whose_folder_was_swapped_for_an_older_one_keeps_nothing(tmp_path, monkeypatch):
    assert process.are_as_imported(0)
    monkeypatch.setattr(process, "__file__", str(tmp_path / "sources.py"))
    assert not process.are_as_imported(0)


def test_a_user_with_no_home_keeps_nothing(cache_folder, monkeypatch, tmp_path):
    for name in ("TRACER_CACHE_DIR", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    disk.write(KEY, b"code")
    assert disk.read(KEY) is None and not os.listdir()


def test_nothing_is_written_once_the_sources_have_changed(cache_folder, monkeypatch):
    monkeypatch.setattr(disk, "_described_with", {len(sys.modules): "this compiler"}.get)
    disk.write(KEY, b"code")
    monkeypatch.setitem(sys.modules, "loaded_after_the_change", sys)
    disk.write(KEY, b"newer code")
    assert disk.read(KEY) == b"code"


def test_the_settings(monkeypatch, tmp_path):
    assert not disk.is_on()
    monkeypatch.delenv("TRACER_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk.folder() == str(tmp_path / "tracer" / "code")
    monkeypatch.setenv("TRACER_CACHE_MB", "1 GB")
    with pytest.raises(ValueError, match="whole number of megabytes"):
        disk.is_on()

import os

import numpy as np

from hffsl.data.cache import ArrayCache


def open_cache(directory):
    return ArrayCache(directory, (2,), np.float32)


def test_add_rows_keeps_rows_of_two_writers(tmp_path):
    first_writer, second_writer = open_cache(tmp_path / "c"), open_cache(tmp_path / "c")
    first_writer.add_rows(["a"], np.array([[1, 2]]))
    second_writer.add_rows(["b", "c"], np.array([[3, 4], [5, 6]]))
    reader = open_cache(tmp_path / "c")
    assert reader.get_rows()[reader.get_indices(["c", "a"])].tolist() == [[5, 6], [1, 2]]


def test_array_cache_ignores_partial_write(tmp_path):
    open_cache(tmp_path / "c").add_rows(["a"], np.array([[1, 2]]))
    for file_name, trailing_bytes in (("rows", bytes(11)), ("keys", b"b")):
        with (tmp_path / "c" / file_name).open("ab") as file:
            file.write(trailing_bytes)
    cache = open_cache(tmp_path / "c")
    assert "b" not in cache
    cache.add_rows(["c"], np.array([[5, 6]]))
    assert cache.get_rows()[cache.get_indices(["a", "c"])].tolist() == [[1, 2], [5, 6]]


def test_array_cache_evicts_only_stale_caches_beyond_four_most_recent(tmp_path):
    for name in "abcde":
        open_cache(tmp_path / name)
    assert len(list(tmp_path.iterdir())) == 5
    for timestamp, name in enumerate("abcde"):
        os.utime(tmp_path / name, (timestamp, timestamp))
    open_cache(tmp_path / "a")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c", "d", "e"]

"""LevelDB, which one process at a time can open."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opreg
from opreg.core import C, CreateOperator
from opreg.io import load_weights
from opreg.io.db.records import read_records, write_records

plyvel = pytest.importorskip("plyvel")

pytestmark = pytest.mark.usefixtures("in_a_temporary_folder")


def put(*keys, mode=C.Mode.new):
    db = C.create_db("leveldb", "data", mode)
    transaction = db.new_transaction()
    for key in keys:
        transaction.put(key, key * 1000)
    db.close()


def keys():
    return [key for key, _ in read_records("data")]


def test_readers_and_a_writer_share_it_and_then_let_go():
    put(b"c", b"a")
    first, second = read_records("data"), read_records("data", "leveldb", skip=1)
    assert (next(first)[0], next(second)[0]) == (b"a", b"c")
    put(b"b", mode=C.Mode.write)
    assert keys() == [b"a", b"b", b"c"]
    put(b"d")
    assert [key for key, _ in first] == [b"c"]
    del second
    with plyvel.DB("data") as db:
        assert list(db) == [(b"d", b"d" * 1000)]


def test_a_checkpoint():
    ws = opreg.Workspace({"x": np.arange(5.0), "y": 1})
    for blobs in ["x", "y"], ["x"]:
        ws.run(CreateOperator("Save", blobs, [], db="data", db_type="leveldb", chunk_size=2))
    assert {name: x.tolist() for name, x in load_weights("data").items()} == {"x": [0, 1, 2, 3, 4]}


def test_a_failed_write_changes_nothing():
    put(b"old")
    for path in "data", "other":
        with pytest.raises(opreg.Error, match="a key has from 1"):
            write_records(path, "leveldb", [(b"new", [b""]), (b"", [b""])])
    assert (keys(), os.listdir()) == ([b"old"], ["data"])


def test_it_can_be_deleted_and_made_again_under_a_reader():
    put(b"a", b"b")
    next(reader := read_records("data"))
    shutil.rmtree("data")
    put(b"c")
    assert keys() == [b"c"]
    with pytest.raises(opreg.Error, match="deleted while it was being read"):
        next(reader)


@pytest.mark.parametrize("mode", C.Mode)
def test_another_folder_is_left_alone(mode):
    os.mkdir("data")
    Path("data/000001.log").touch()
    with pytest.raises(opreg.Error, match="not a LevelDB database"):
        C.create_db("leveldb", "data", mode)
    assert os.listdir("data") == ["000001.log"]


@pytest.mark.parametrize("suffix", ["log", "ldb"])
def test_damage_is_an_error(suffix):
    write_records("data", "leveldb", [(b"%d" % i, [os.urandom(3000)]) for i in range(9)])
    if suffix == "ldb":
        keys()  # Opening moves the log's records to a table.
    (file,) = Path("data").glob(f"*.{suffix}")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(opreg.Error, match=r"cannot read 'data': .*checksum"):
        keys()


def test_another_process_has_it_open():
    put(b"a")
    code = "import plyvel; db = plyvel.DB('data'); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(opreg.Error, match="another program has it open"):
            keys()
        other.communicate(b"\n")

"""Tables of text, as people save them."""

import os
from pathlib import Path

import numpy as np
import pytest

import opreg
from opreg import core, workspace
from opreg.compat.schema import FetchRecord, Scalar, Struct
from opreg.compat.text_file_reader import TextFileReader
from opreg.io import text_files

pytestmark = pytest.mark.usefixtures("in_a_temporary_folder")

TEXT = "café\t1.5\t7\n two words\t-2e3\t-8\n"
COLUMNS = [["café", " two words"], [1.5, -2000], [7, -8]]


def reading(data, batch_size=5, **args):
    """Return a function that reads the next batch."""
    Path("table").write_bytes(data)
    init, net = core.Net("init"), core.Net("read")
    schema = Struct(("name", str), ("more", Struct(("x", Scalar(np.float32)), ("id", np.int32))))
    _, record = TextFileReader(init, "table", schema, batch_size=batch_size, **args).read_record(
        net
    )
    assert record.field_names() == ["name", "more:x", "more:id"]
    assert record.more.id() is record[1]["id"].get()
    workspace.RunNetOnce(init)

    def read():
        workspace.RunNetOnce(net)
        return [column.tolist() for column in FetchRecord(record).field_blobs()]

    return read


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.rstrip().encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        ("\n" + TEXT.replace("\n", "\n\n \n\t\t\n")).encode(),
        b"".join(line.encode("utf-8-sig") for line in [*TEXT.splitlines(True), ""]),
        TEXT.replace("\n", "\t\n").encode(),
        TEXT.replace("\n", ".0\n").encode(),
    ],
    ids=["plain", "unended", "CR", "CRLF", "UTF-16", "blank lines", "joined", "tabs", "points"],
)
def test_every_way_to_save_it_gives_the_same_rows(data):
    read = reading(data, num_passes=2)
    assert read() == [column * 2 for column in COLUMNS]
    assert read() == [[], [], []]


def test_other_encodings_pass_through_as_bytes():
    assert reading(TEXT.encode("latin-1"))()[0][0].encode(errors="surrogateescape") == b"caf\xe9"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a,1,2", "line 4 must have 3 fields between tabs, but has 1"),
        ("a\t1\t2\t3", "line 4 must have 3 fields between tabs, but has 4"),
        ("a\t1,5\t2", "field 2 of line 4 must be a number of type float32, got '1,5'"),
        ("a\t\t2", "field 2 of line 4"),
        ("a\t1_0\t2", "field 2 of line 4"),
        ("a\t1e39\t2", "field 2 of line 4"),
        ("a\t1\t2.5", "field 3 of line 4"),
        ("a\t1\t2.000", "field 3 of line 4"),
        ("a\t1\t2147483648", "field 3 of line 4"),
        ("a\0\t\0", "line 4 has a zero byte"),
        ("a" * 99, "line 4 has more than 50 characters"),
    ],
)
def test_a_bad_line_is_named_and_its_batch_can_be_read_once_it_is_mended(
    line, message, monkeypatch
):
    monkeypatch.setattr(text_files, "MAX_LINE", 50)
    read = reading(f"{TEXT}\n{line}".encode())
    with pytest.raises(opreg.Error, match=f"cannot read '.*table': {message}"):
        read()
    Path("table").write_bytes(TEXT.encode())
    assert read() == COLUMNS


def test_an_empty_file_ends_at_once():
    assert reading(b"\n", num_passes=2**62)() == [[], [], []]


def test_a_forked_child_leaves_its_parent_in_place():
    read = reading(b"".join(b"a\t0\t%d\n" % i for i in range(9000)), batch_size=3000)
    read()
    if (child := os.fork()) == 0:
        try:
            os._exit(read()[2] != list(range(3000, 6000)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert read()[2] == list(range(3000, 6000))


def test_a_missing_file_is_refused_at_once():
    with pytest.raises(opreg.Error, match="cannot read 'absent': No such file"):
        workspace.RunOperatorOnce(
            core.CreateOperator("CreateTextFileReader", [], "r", filename="absent", field_types=[1])
        )

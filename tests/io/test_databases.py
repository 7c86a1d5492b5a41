import os
import warnings
from pathlib import Path

import lmdb
import numpy as np
import pytest

import opreg
from opreg import brew, core, model_helper, optimizer, workspace
from opreg.core import C, CreateOperator
from opreg.graph.tensors import array_to_proto
from opreg.io import load_net, save_net
from opreg.io.db.records import append_records, read_records, write_records
from opreg.proto.caffe2_pb2 import TensorProto, TensorProtos

both_types = pytest.mark.parametrize("db_type", ["minidb", "lmdb"])


pytestmark = pytest.mark.usefixtures("in_a_temporary_folder")


def write(db_type, examples, mode=C.Mode.new, start=0):
    transaction = C.create_db(db_type, "data", mode).new_transaction()
    for i, example in enumerate(examples, start):
        protos = [x if isinstance(x, TensorProto) else array_to_proto(x) for x in example]
        transaction.put(f"{i:05}", TensorProtos(protos=protos).SerializeToString())


def numbers(count):
    return [[np.int32(i)] for i in range(count)]


def opened(**args):
    ws = opreg.Workspace()
    ws.run(CreateOperator("CreateDB", [], "reader", db="data", **args))
    return ws


def batch(ws, size):
    ws.run(CreateOperator("TensorProtosDBInput", "reader", "x", batch_size=size))
    return ws["x"].tolist()


@both_types
def test_a_dropped_transaction_is_committed_and_write_mode_adds(db_type):
    write(db_type, numbers(5))
    write(db_type, numbers(2))
    write(db_type, numbers(1), C.Mode.write, start=2)
    cursor, keys = C.create_db(db_type, "data", C.Mode.read).new_cursor(), []
    while cursor.valid():
        keys.append(cursor.key())
        cursor.next()
    assert keys == [b"00000", b"00001", b"00002"]
    with pytest.raises(opreg.Error, match="past the last record"):
        cursor.value()
    assert db_type in C.registered_dbs() and not cursor.supports_seek()
    cursor.seek_to_first()
    assert TensorProtos.FromString(cursor.value()).protos[0].int32_data == [0]


def test_misuse_of_a_database():
    db = C.create_db("minidb", "data", C.Mode.new)
    transaction = db.new_transaction()
    with pytest.raises(opreg.Error, match="a key has from 1"):
        transaction.put("", b"value")
    db.close()
    with pytest.raises(opreg.Error, match="closed"):
        transaction.put("key", b"value")
    with pytest.raises(opreg.Error, match="'lmdb' or 'leveldb', got 'rocksdb'"):
        C.create_db("rocksdb", "data", C.Mode.read)
    with pytest.raises(opreg.Error, match="no records"):
        batch(opened(), 1)
    with pytest.raises(opreg.Error, match="cannot read 'absent': No such file"):
        C.create_db("lmdb", "absent", C.Mode.read)


@both_types
def test_two_readers_share_a_database(db_type):
    write(db_type, numbers(1100))
    evens, odds = (opened(db_type=db_type, num_shards=2, shard_id=i) for i in range(2))
    assert batch(evens, 0) == 0
    assert batch(odds, 551) == [*range(1, 1100, 2), 1]
    assert batch(evens, 2) == [2, 4]


@both_types
def test_a_saved_reader_goes_on_where_it_was(db_type):
    write(db_type, numbers(7))
    first, second = opened(num_shards=2, shard_id=1), opreg.Workspace()
    assert batch(first, 2) == [1, 3]
    first.run(CreateOperator("Save", "reader", [], db="saved"))
    os.rename("data", "away")  # Loading opens no other file.
    second.run(CreateOperator("Load", [], "reader", db="saved"))
    os.rename("away", "data")
    assert batch(second, 3) == batch(first, 3) == [5, 1, 3]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ([np.ones(3)], r"is float64\[3\], but the batch began with float64\[2\]"),
        ([np.ones(2)] * 2, "holds 2 tensors, and the operator has 1 outputs"),
        ([TensorProto(dims=[10**12], float_data=[1])], "cannot hold its 1 values"),
    ],
)
def test_a_bad_record_is_named(second, message):
    write("minidb", [[np.ones(2)], second])
    with pytest.raises(opreg.Error, match=f"record b'00001' of 'data': .*{message}"):
        batch(opened(), 2)


def test_an_lmdb_may_be_one_file_or_hold_named_databases():
    with lmdb.open("data", subdir=False, max_dbs=1) as environment:
        environment.open_db(b"labels")
        with environment.begin(write=True) as transaction:
            transaction.put(b"a", b"1")
            expected = list(transaction.cursor())
    assert list(read_records("data")) == expected and len(expected) == 2


def test_an_lmdb_may_end_before_its_free_pages():
    with lmdb.open("data") as environment:
        for key in b"a", b"b", b"c":
            with environment.begin(write=True) as transaction:
                transaction.put(key, b"1")
        with environment.begin(write=True) as transaction:
            transaction.put(b"dropped", bytes(100_000))
            transaction.delete(b"dropped")
        pages, page_size = environment.info()["last_pgno"] + 1, environment.stat()["psize"]
    assert os.path.getsize("data/data.mdb") < pages * page_size
    write("lmdb", numbers(1), C.Mode.write)
    assert [key for key, _ in read_records("data")] == [b"00000", b"a", b"b", b"c"]


@both_types
def test_a_forked_child_reads_without_moving_its_parent(db_type):
    write(db_type, numbers(3000))
    ws, cursor = opened(), C.create_db(db_type, "data", C.Mode.read).new_cursor()

    def read_on():
        for _ in range(2000):
            cursor.next()
        return batch(ws, 2000) == list(range(1, 2001)) and cursor.key() == b"02000"

    assert batch(ws, 1) == [0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking with threads.
        child = os.fork()
    if child == 0:
        try:
            os._exit(not read_on())
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and read_on()


def test_ctrl_c_skips_no_record(monkeypatch):
    write("minidb", numbers(9))
    ws, cursor = opened(), C.create_db("minidb", "data", C.Mode.read).new_cursor()
    assert batch(ws, 1) == [0]
    for reads, action in (7, lambda: batch(ws, 4)), (1, cursor.next):
        budget = iter([os.pread] * reads)

        def read(*args, budget=budget):
            for real in budget:
                return real(*args)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "pread", read)
            action()
    cursor.next()
    assert batch(ws, 4) == [1, 2, 3, 4] and cursor.key() == b"00001"


def test_a_truncated_lmdb_is_refused():
    write("lmdb", [[np.ones(10**4)]] * 4)
    os.truncate("data/data.mdb", os.path.getsize("data/data.mdb") // 2)
    with pytest.raises(opreg.Error, match="truncated"):
        opened()


@pytest.mark.parametrize("options", [{}, {"lib_version": 1}], ids=["0.9", "1.0"])
def test_an_lmdb_reads_as_its_own_library_reads_it(options):
    rng = np.random.default_rng(0)
    with lmdb.open("data", map_size=1 << 28, sync=False, **options) as environment:
        assert list(read_records("data")) == []
        for _ in range(3):
            with environment.begin(write=True) as transaction:
                for i in rng.integers(0, 900, 700):
                    key, size = b"%d" % i + b"-" * (i % 400), rng.choice([-1, 0, 7, 2000, 9000])
                    if size < 0:
                        transaction.delete(key)
                    else:
                        transaction.put(key, rng.bytes(size))
            with environment.begin() as transaction:
                expected = list(transaction.cursor())
            assert list(read_records("data")) == expected
            assert list(read_records("data", skip=200)) == expected[200:]
        assert environment.stat()["depth"] >= 3


def test_an_lmdb_may_be_written_while_it_is_read():
    keys = [b"%05d" % i for i in range(2000)]
    write_records("data", "lmdb", [(key, [b"old"]) for key in keys])
    records = read_records("data")
    first = [next(records) for _ in range(700)]
    for _ in range(4):  # Enough to reuse the pages that the reader began with.
        append_records("data", "lmdb", [(key, [b"new" * 9]) for key in keys])
    write_records("data", "lmdb", [(b"other", [b""])])
    rest = list(records)
    assert [key for key, _ in first + rest] == keys and rest[-1][1] == b"new" * 9


@both_types
def test_a_damaged_database_may_be_replaced_but_not_added_to(db_type):
    write(db_type, numbers(500))
    file = Path("data/data.mdb" if db_type == "lmdb" else "data")
    file.write_bytes(damaged := file.read_bytes()[:8192].ljust(file.stat().st_size, b"\xff"))
    with pytest.raises(opreg.Error, match="damaged"):
        write(db_type, numbers(1), C.Mode.write)
    assert file.read_bytes() == damaged
    write(db_type, numbers(2))
    assert batch(opened(), 3) == [0, 1, 0]


@both_types
def test_a_failed_write_changes_nothing(db_type):
    records = [(b"good", [b"1" * 10**5]), (b"", [b"2"])]
    with pytest.raises(opreg.Error, match="cannot write 'data'"):
        write_records("data", db_type, records)
    assert os.listdir() == []
    write_records("data", db_type, [(b"old", [b"0"])])
    with pytest.raises(opreg.Error, match="cannot write 'data'"):
        write_records("data", db_type, records)
    assert list(read_records("data")) == [(b"old", b"0")]


def test_a_text_net_trains_on_an_lmdb():
    """Each class lights one band of rows, stored as bytes as the MNIST tools store them."""
    rng = np.random.default_rng(0)
    images, labels = rng.integers(0, 100, (96, 1, 12, 12), np.uint8), rng.integers(0, 4, 96)
    for image, label in zip(images, labels, strict=True):
        image[0, 3 * label : 3 * label + 3] += 150
    stored = [TensorProto(dims=x.shape, data_type="BYTE", byte_data=x.tobytes()) for x in images]
    write("lmdb", zip(stored, labels.astype(np.int32), strict=True))

    model = model_helper.ModelHelper("train")
    reader = model.param_init_net.CreateDB([], "reader", db="data", db_type="lmdb")
    pixels, label = model.net.TensorProtosDBInput(reader, ["pixels", "label"], batch_size=32)
    x = model.net.Cast(pixels, "x", to=core.DataType.FLOAT).Scale([], "x", scale=1 / 256)
    x = brew.conv(model, model.net.StopGradient(x, x), "conv", 1, 6, kernel=3)
    x = brew.max_pool(model, x, "pool", kernel=2, stride=2)
    scores = brew.softmax(model, brew.fc(model, x, "fc", 6 * 5 * 5, 4), "scores")
    brew.accuracy(model, [scores, label], "accuracy")
    model.AddGradientOperators([scores.LabelCrossEntropy(label, "losses").AveragedLoss([], "loss")])
    optimizer.build_sgd(model, 0.1)
    model.param_init_net.set_rand_seed(1)
    save_net(model.param_init_net, "init.pbtxt")
    save_net(model.net, "train.pbtxt")

    workspace.RunNetOnce(load_net("init.pbtxt"))
    workspace.CreateNet(net := load_net("train.pbtxt"))
    workspace.RunNet(net, 60)
    assert workspace.FetchBlob("accuracy") == 1 and workspace.FetchBlob("loss") < 0.1


def test_a_net_that_opens_its_own_database_reads_on():
    write("minidb", numbers(6))
    net = core.Net("reading")
    net.TensorProtosDBInput(net.CreateDB([], "reader", db="data"), "x", batch_size=2)
    ws = opreg.Workspace()
    ws.create_net(net).run(3)
    assert ws["x"].tolist() == [4, 5]
    created = ws.create_net(net, overwrite=True)
    for _ in range(2):
        created.run(2)
        assert ws["x"].tolist() == [2, 3]
        del ws["reader"]


def test_a_net_that_only_opens_a_database_rewinds_it():
    write("minidb", numbers(6))
    net, ws = core.Net("opening"), opreg.Workspace()
    net.CreateDB([], "reader", db="data")
    net.ConstantFill([], "other")
    created = ws.create_net(net)
    for _ in range(2):
        created.run()
        ws.run(CreateOperator("TensorProtosDBInput", "reader", "x", batch_size=2))
        assert ws["x"].tolist() == [0, 1]

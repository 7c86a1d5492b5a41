import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from paths import DATA

import opreg
from opreg import core, workspace
from opreg.core import CreateOperator
from opreg.io import load_weights, save_weights
from opreg.io.checkpoint import format as checkpoints
from opreg.io.db.records import read_records, write_records
from opreg.proto.caffe2_pb2 import BlobProto, BlobSerializationOptions, SerializationOptions

DTYPES = [
    "float16",
    "float32",
    "float64",
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
]
# What both stored checkpoints hold, in chunks of four. Caffe2 1.10.2 wrote the one named for it.
STORED = {name: np.array([[1, 0, -2], [3, 100, -100]]).astype(name) for name in DTYPES} | {
    "empty": np.zeros((0, 3), np.float32),
    "scalar": np.array(2.5, np.float32),
    "strings": np.array([b"a", b"", b"b\0"], object),
    "text": np.array(b"hello", object),
}


pytestmark = pytest.mark.usefixtures("in_a_temporary_folder")


def save(ws, names=None, db="saved", **args):
    ws.run(CreateOperator("Save", list(ws) if names is None else names, [], db=db, **args))


def load(ws, names=(), db="saved", **args):
    ws.run(CreateOperator("Load", [], names, db=str(db), **{"load_all": not names} | args))
    return ws


def assert_holds(ws, arrays):
    for name, array in arrays.items():
        assert (ws[name].dtype, ws[name].shape) == (array.dtype, array.shape)
        assert ws[name].tolist() == array.tolist()


def rewrite(change):
    records = change(list(read_records("saved")))
    write_records("saved", "minidb", [(key, [value]) for key, value in records])


def as_caffe2_writes(edit=lambda proto: None):
    def strip(key, value):
        proto = BlobProto.FromString(value)
        proto.DiscardUnknownFields()
        edit(proto)
        return key, proto.SerializeToString()

    rewrite(lambda records: [strip(*record) for record in records])


@pytest.mark.parametrize("file", ["checkpoint_caffe2.minidb", "checkpoint_v1.minidb"])
def test_stored_checkpoints_still_load(file):
    ws = load(opreg.Workspace({"keys": np.array([9, 7, 8])}, seed=0), db=DATA / file)
    assert_holds(ws, STORED)
    ws.run(CreateOperator("IndexGet", ["index", "keys"], "ids"))
    assert ws["ids"].tolist() == [2, 1, 0]  # It held 7 and 9, and was frozen.
    assert ws.random_state == ((5, {"noise": 2}) if "v1" in file else (0, {}))


def test_what_is_written_is_still_version_1():
    ws = load(opreg.Workspace(), db=DATA / "checkpoint_v1.minidb")
    save(ws, [*STORED, "index", "mutex"], chunk_size=4)
    assert Path("saved").read_bytes() == (DATA / "checkpoint_v1.minidb").read_bytes()


def test_a_later_version_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "VERSION", 2)
        save(opreg.Workspace(STORED))
    with pytest.raises(opreg.Error, match="version 2"):
        load(opreg.Workspace())


def test_a_blob_of_an_unknown_type_loads_and_is_saved_again():
    counter = BlobProto(name="c", type="Counter", content=b"3").SerializeToString()
    write_records("saved", "minidb", [(b"c", [counter])])
    save(load(opreg.Workspace()))
    as_caffe2_writes()
    assert list(read_records("saved")) == [(b"c", counter)]


@pytest.mark.parametrize("db_type", ["minidb", "lmdb"])
def test_saving_again_replaces_everything(db_type):
    save(opreg.Workspace({"old": np.ones(3)}), db_type=db_type)
    save(opreg.Workspace(STORED), db_type=db_type, chunk_size=1)
    ws = load(opreg.Workspace())
    assert_holds(ws, STORED)
    assert "old" not in ws


def test_every_flipped_byte_and_every_truncation_is_caught():
    save(opreg.Workspace({"a": np.arange(4.0), "b": b"text"}), chunk_size=2)
    whole = Path("saved").read_bytes()
    before = {"a": np.ones(2), "b": np.zeros(1)}
    ws = opreg.Workspace(before, seed=3)
    for i in range(len(whole)):
        for damaged in whole[:i], whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :]:
            Path("saved").write_bytes(damaged)
            with pytest.raises(opreg.Error, match=r"damaged|truncated|empty"):
                load(ws, ["a"])
    assert_holds(ws, before)
    assert ws.random_state.seed == 3


def test_a_string_of_caffe2s_may_end_like_a_checksum():
    text = b"x" + checkpoints._checksum(b"")
    save(opreg.Workspace({"s": text}))
    as_caffe2_writes()
    assert load(opreg.Workspace())["s"].item() == text


def test_chunks_may_come_in_any_order():
    save(opreg.Workspace(STORED), chunk_size=2)
    rewrite(lambda records: records[::-1])
    assert_holds(load(opreg.Workspace()), STORED)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda records: records[:1] + records[2:], "lacks elements 2 to 4"),
        (lambda records: records + records[:1], "stored twice"),
    ],
)
def test_chunks_must_cover_a_tensor_once_even_without_checksums(change, message):
    save(opreg.Workspace({"x": np.arange(6.0)}), chunk_size=2)
    as_caffe2_writes()
    rewrite(change)
    with pytest.raises(opreg.Error, match=message):
        load(opreg.Workspace())


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([10**12], "too short"),
        ([-6], "no tensor"),
        ([0, 2**62, 2**62], "no tensor"),
        ([1] * 17, "limit"),
    ],
)
def test_impossible_shapes_are_refused_before_allocating(dims, message):
    def edit(proto):
        proto.tensor.dims[:] = dims

    save(opreg.Workspace({"x": np.arange(6.0)}))
    as_caffe2_writes(edit)
    with pytest.raises(opreg.Error, match=message):
        load(opreg.Workspace())


def test_a_refused_blob_undoes_those_before_it():
    save(opreg.Workspace({"a": np.ones(1), "b": np.ones(1), "c": np.ones(1)}))
    ws = opreg.Workspace({"a": np.zeros(1), "c": np.zeros(1)})
    ws.freeze("c", [])
    with pytest.raises(opreg.Error, match="frozen"):
        load(ws)
    assert {name: ws[name].item() for name in ws} == {"a": 0, "c": 0}


def test_names():
    ws = opreg.Workspace({"gpu_0/w": np.ones(1), "x#%1": np.zeros(1)})
    save(ws, strip_prefix="0/")
    assert list(load(opreg.Workspace(), add_prefix="old/")) == ["old/w", "old/x#%1"]
    assert list(load(opreg.Workspace(), ["w", "v"], allow_incomplete=1)) == ["w"]
    with pytest.raises(opreg.Error, match="has no blob named 'v'"):
        load(opreg.Workspace(), ["w", "v"])
    with pytest.raises(opreg.Error, match="two blobs have the stored name 'a'"):
        save(ws, blob_name_overrides=["a", "a"])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"dbs": ["saved"]}, "only one of db, dbs and readers"),
        ({"load_all": 0}, "nothing to load"),
        ({"restore_random_state": 1}, "holds no random state"),
    ],
)
def test_an_argument_that_could_have_no_effect_is_refused(args, message):
    save_weights({"w": np.ones(1)}, "saved", "minidb")
    with pytest.raises(opreg.Error, match=message):
        load(opreg.Workspace(), **args)


def test_paths_start_in_the_root_folder():
    workspace.ResetWorkspace(Path("root"))
    assert os.path.isdir("root")
    workspace.FeedBlob("x", np.ones(1))
    workspace.RunOperatorOnce(CreateOperator("Save", "x", [], db="inside"))
    workspace.RunOperatorOnce(CreateOperator("Save", "x", [], db="outside", absolute_path=1))
    assert os.path.isfile("root/inside") and os.path.isfile("outside")


def test_floats_may_be_stored_as_bfloat16():
    x = np.random.default_rng(0).integers(0, 2**32, 5000, np.uint32).view(np.float32)
    x[:3] = np.array([0x7F800001, 0xFFFFFFFF, 0x3F808000], np.uint32).view(np.float32)
    rule = BlobSerializationOptions(float_format=BlobSerializationOptions.FLOAT_BFLOAT16)
    save(opreg.Workspace({"x": x}), options=SerializationOptions(options=[rule]))
    assert os.path.getsize("saved") < 0.55 * x.nbytes
    with np.errstate(invalid="ignore"):
        expected = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(load(opreg.Workspace())["x"], expected)


def test_saving_copies_no_more_than_a_few_chunks():
    ws = opreg.Workspace({name: np.ones(10**6, name) for name in ("float32", "float16", "int64")})
    save(ws, ["float16"])  # Whatever is imported on first use.
    tracemalloc.start()
    save(ws, chunk_size=10**4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 10**4 * 8


@pytest.mark.parametrize("killed", [False, True])
def test_an_interrupted_save_leaves_the_previous_file(killed):
    save(opreg.Workspace(STORED))
    script = f"""if True:
        import resource, signal, numpy, opreg.core
        ws = opreg.Workspace(dict(x=numpy.ones(10**5)))
        op = opreg.core.CreateOperator("Save", "x", [], db="saved")
        net = ws.create_net(op)
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        net.run()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert_holds(load(opreg.Workspace()), STORED)
    if killed:
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert "cannot write 'saved': File too large" in done.stderr
        assert os.listdir() == ["saved"]


def test_saving_keeps_a_link_and_the_mode():
    Path("real").touch(0o600)
    os.symlink("real", "saved")
    save(opreg.Workspace(STORED))
    assert os.path.islink("saved") and os.stat("real").st_mode & 0o777 == 0o600
    assert_holds(load(opreg.Workspace(), db="real"), STORED)


def test_training_resumes_bit_for_bit():
    net = core.Net("step")
    noise = net.GaussianFill([], "noise", shape=[64])
    net.Dropout(noise, ["dropped", "mask"], ratio=0.5, is_test=0)
    net.Add(["w", "dropped"], "w")
    first = opreg.Workspace({"w": np.zeros(64, np.float32)})
    first.create_net(net).run(3)
    save(first, ["w"])
    first.nets[net.Name()].run(3)
    second = load(opreg.Workspace(), ["w"])
    second.create_net(net).run(3)
    assert second["w"].tobytes() == first["w"].tobytes()


def test_loading_some_of_the_blobs_leaves_the_random_state():
    save(opreg.Workspace(STORED, seed=1))
    assert load(opreg.Workspace(seed=2), ["bool"]).random_state.seed == 2
    assert load(opreg.Workspace(seed=2), ["bool"], restore_random_state=1).random_state.seed == 1
    assert load(opreg.Workspace(seed=2), restore_random_state=0).random_state.seed == 2


def test_serialize_blob():
    for name, array in STORED.items():
        workspace.FeedBlob(name, array)
        workspace.DeserializeBlob("copy", workspace.SerializeBlob(name))
        np.testing.assert_array_equal(workspace.FetchBlob("copy"), workspace.FetchBlob(name))


@pytest.mark.parametrize("file", ["w.npz", "w.safetensors", "w.minidb", "w.lmdb"])
def test_weight_files(file):
    weights = {name: STORED[name] for name in [*DTYPES, "empty", "scalar"]}
    weights |= {"file": np.ones((2, 3)).T, "a/b": np.ones(1, np.uint64)}
    if file != "w.npz":
        weights["brain"] = np.array([1.5, -2], ml_dtypes.bfloat16)
    save_weights(weights, file)
    os.rename(file, "any name")
    loaded = load_weights("any name")
    assert loaded.keys() == weights.keys()
    assert_holds(loaded, weights)


def test_what_a_weight_format_cannot_hold_is_never_lost_in_silence():
    with pytest.warns(opreg.OpregWarning, match="stored as float32"):
        save_weights({"w": np.ones(2, ml_dtypes.bfloat16)}, "w.npz")
    with pytest.raises(opreg.Error, match="zero byte"):
        save_weights(STORED, "w.npz")
    with pytest.raises(opreg.Error, match="holds strings"):
        save_weights(STORED, "w.safetensors")
    assert load_weights("w.npz")["w"].tolist() == [1, 1]


def test_nothing_is_unpickled():
    np.savez("w.npz", w=np.array([{}], object))
    with pytest.raises(opreg.Error, match="'w' holds pickled objects"):
        load_weights("w.npz")

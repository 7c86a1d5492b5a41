"""A save either fails and changes nothing, or is durable, loadable and as private as before."""

import errno
import os
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import opreg
from opreg import core
from opreg.io import load_net, load_plan, load_weights, save_net, save_weights
from opreg.io.db.records import read_records, write_records
from opreg.io.files import make_folders
from opreg.proto.caffe2_pb2 import ExecutionStep, NetDef, OperatorDef, PlanDef

pytestmark = pytest.mark.usefixtures("in_a_temporary_folder")

FILES = ["w.npz", "w.safetensors", "w.minidb", "w.lmdb"]
ONE = {"w": np.ones(1)}
RELU = core.CreateOperator("Relu", "x", "y")


def data_of(file):
    return f"{file}/data.mdb" if file.endswith(".lmdb") else file


@pytest.mark.parametrize("file", FILES)
def test_whatever_is_saved_loads(file):
    names = ["", "__metadata__", "a\0b", "w.npy", "x#%1", "\udcff", "n" * 70_000, "a\0\0\0b\0\0\0"]
    cases = [{name: np.zeros(2), **ONE} for name in names]
    cases += [{"w": np.ones([1] * 17)}, {"s#%0": np.array(b"text", object), "s": np.ones(2)}]
    cases += [{"w": np.ones(1), core.BlobReference("w"): np.zeros(1), b"w": np.zeros(1)}]
    save_weights(stored := ONE, file)
    for weights in cases:
        try:
            save_weights(weights, file)
            stored = weights
        except opreg.Error as error:
            assert f"cannot write '{file}'" in str(error)
        loaded = load_weights(file)
        assert {k: v.tolist() for k, v in loaded.items()} == {
            k: v.tolist() for k, v in stored.items()
        }
    assert os.listdir() == [file]


def test_a_bool_may_be_any_byte():
    save_weights({"mask": np.uint8([0, 255, 2]).view(bool)}, "w.minidb")
    assert load_weights("w.minidb")["mask"].tolist() == [False, True, True]


def test_a_record_may_look_like_another_format():
    write_records("data", "minidb", [(b'{"id": 1}', [b""])])
    assert list(read_records("data")) == [(b'{"id": 1}', b"")]


@pytest.mark.parametrize("ops", [[], [RELU]])
def test_a_net_may_have_any_name(ops):
    for start in "head", "!--", "<html", "ir_version:", "name":
        for size in range(len(start), 130):
            net = NetDef(name=start.ljust(size, "_"), op=ops)
            assert load_net(net.SerializeToString()) == net


def test_a_plan_without_operators_loads():
    save_net(plan := PlanDef(name="plan", execution_step=[ExecutionStep(name="step")]), "plan.pb")
    assert load_plan("plan.pb") == plan


def test_a_net_that_could_not_be_loaded_is_not_saved():
    save_net(net := NetDef(op=[RELU]), "net.pb")
    with pytest.raises(opreg.Error, match="has no type"):
        save_net(NetDef(op=[OperatorDef(output=["y"])]), "net.pb")
    assert load_net("net.pb") == net


@pytest.mark.parametrize("file", FILES)
def test_saving_a_workspace_copies_no_whole_array(file):
    ws = opreg.Workspace({"w": np.ones(12_000_000, np.float32)})
    save_weights(ONE, file)  # Whatever is imported on first use.
    tracemalloc.start()
    save_weights(ws, file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ws.view("w").nbytes / 2


@pytest.mark.parametrize("file", FILES)
def test_permissions_are_the_umasks_and_then_the_old_files(file):
    Path("plain").touch()
    save_weights(ONE, file)
    assert os.stat(data_of(file)).st_mode == os.stat("plain").st_mode
    group = 1234 if os.geteuid() == 0 else max(os.getgroups(), default=os.getegid())
    os.chown(data_of(file), -1, group)
    os.chmod(data_of(file), 0o640)
    save_weights(ONE, file)
    status = os.stat(data_of(file))
    assert (status.st_gid, stat.S_IMODE(status.st_mode)) == (group, 0o640)


def test_a_read_only_file_is_not_replaced():
    for file in FILES:
        save_weights(ONE, file)
        os.chmod(data_of(file), 0o444)
    script = f"""if True:
        import ctypes, os, pytest, opreg.io
        if os.geteuid() == 0:  # Give up the capabilities with which root writes anything.
            ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522), (ctypes.c_uint32 * 6)())
        for file in {FILES}:
            with pytest.raises(opreg.Error, match="Permission denied"):
                opreg.io.save_weights(dict(other=[2.0]), file)
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert all(list(load_weights(file)) == ["w"] for file in FILES)


@pytest.mark.parametrize("form", ["npz", "safetensors", "minidb"])
def test_an_open_descriptor_is_written_to_and_not_replaced(form):
    with open("log", "ab", buffering=0) as log:
        log.write(b"before")
        os.symlink(f"/dev/fd/{log.fileno()}", "stdout")
        save_weights(ONE, "stdout", form)
        log.write(b"after")
    data = Path("log").read_bytes()
    assert (data[:6], data[-5:]) == (b"before", b"after")
    Path("middle").write_bytes(data[6:-5])
    assert load_weights("middle")["w"] == 1


def test_new_folders_are_synced_into_their_parents(monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda f: synced.add(os.stat(f).st_ino))
    make_folders("a/b")
    save_weights(ONE, "a/b/w.lmdb")
    paths = [".", "a", "a/b", "a/b/w.lmdb", "a/b/w.lmdb/data.mdb"]
    assert synced == {os.stat(path).st_ino for path in paths}


def test_a_folder_that_fails_to_sync_is_an_error_unless_none_can(monkeypatch):
    def sync(file):
        if stat.S_ISDIR(os.stat(file).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", sync)
    code = errno.EINVAL
    save_weights(ONE, "w.npz")
    code = errno.EIO
    with pytest.raises(opreg.Error, match="Input/output error"):
        save_weights(ONE, "w.npz")

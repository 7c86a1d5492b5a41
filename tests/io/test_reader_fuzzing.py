"""Damaged files either load or raise an opreg.Error.

OPREG_EXAMPLES and OPREG_SEED make the run longer, and different.
"""

import contextlib
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from paths import DATA

import opreg
from opreg import core
from opreg.core import CreateOperator
from opreg.graph.tensors import array_to_proto
from opreg.io import load_net, load_plan, load_weights, save_net, save_weights
from opreg.io.checkpoint.format import _checksum
from opreg.io.db import minidb
from opreg.io.db.records import read_records, write_records
from opreg.io.drawing import draw
from opreg.io.models import load_parts, weights_to_net
from opreg.io.summary import summarize
from opreg.io.weights import load_array
from opreg.proto.caffe2_pb2 import NetDef, TensorProtos

MUTANTS = 50 * int(os.environ.get("OPREG_EXAMPLES", 6))
WEIGHTS = {
    "w": np.ones((2, 3), np.float32),
    "b": np.ones(2, np.float32),
    "h": np.ones(2, np.float16),
}
EXTREMES = [
    b"\0",
    b"\x7f",
    b"\xff",
    b"\xff\xff\xff\x7f",
    b"\xff" * 9 + b"\x01",
    b"{",
    b'"',
    b"9" * 30,
]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        start, other = (rng.randrange(len(data) + 1) for _ in range(2))
        piece = rng.choice([rng.randbytes(1), bytes([rng.randrange(20)]), rng.choice(EXTREMES)])
        match rng.randrange(8):
            case 0:
                del data[start : start + rng.choice([1, 4, len(data)])]
            case 1:
                data[start:start] = rng.choice([piece, data[other : other + 30]])
            case _:
                data[start : start + len(piece)] = piece
    return bytes(data)


def mutate_a_record(path, rng):
    """Damage one value and mend its framing and checksum, to reach the checks behind those."""
    records = list(read_records(path))
    key, value = records[position := rng.randrange(len(records))]
    has_checksum = value[-6:] == _checksum(key, value[:-6])
    value = mutate(value[:-6] if has_checksum else value, rng)
    records[position] = key, value + _checksum(key, value) * has_checksum
    return [(key, [value]) for key, value in records]


def sample_net():
    net = weights_to_net(WEIGHTS)
    branch = NetDef(op=[CreateOperator("Relu", "w", "r", engine="", random_seed=1)])
    net.op.append(CreateOperator("FC", ["w", "w", "b"], "y", axis=1))
    net.op.append(CreateOperator("If", "c", "r", then_net=branch))
    return net


def write_data_set(path):
    record = TensorProtos(protos=list(map(array_to_proto, WEIGHTS.values()))).SerializeToString()
    write_records(path, "minidb", [(b"key", [record])] * 2)


def read_data_set(path):
    ws = opreg.Workspace()
    ws.run(CreateOperator("CreateDB", [], "reader", db=path))
    ws.run(CreateOperator("TensorProtosDBInput", "reader", list(WEIGHTS), batch_size=3))


def read_checkpoint(path):
    opreg.Workspace().run(CreateOperator("Load", [], [], db=path, load_all=1))


def read_model(path):
    draw(summarize(load_parts(path), {}), "dot")


def copy_of(name):
    return lambda path: shutil.copy(DATA / name, path)


PLAN = core.Plan(core.execution_step("step", core.Net(sample_net()), 2))
SAMPLES = {
    "net.pb": (lambda path: save_net(sample_net(), path), read_model),
    "net.pbtxt": (lambda path: save_net(sample_net(), path), load_net),
    "plan.pb": (lambda path: save_net(PLAN, path), load_plan),
    "weights.npz": (lambda path: save_weights(WEIGHTS, path), load_weights),
    "compressed.npz": (lambda path: np.savez_compressed(path, **WEIGHTS), load_weights),
    "weights.safetensors": (lambda path: save_weights(WEIGHTS, path), load_weights),
    "input.npy": (lambda path: np.save(path, WEIGHTS["w"]), load_array),
    "data.minidb": (write_data_set, read_data_set),
    "ours.minidb": (copy_of("checkpoint_v1.minidb"), read_checkpoint),
    "theirs.minidb": (copy_of("checkpoint_caffe2.minidb"), read_checkpoint),
    "exported.minidb": (copy_of("predictor_caffe2.minidb"), read_model),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAMPLES)
def test_damage_raises_only_errors_of_ours(name, tmp_path):
    write, read = SAMPLES[name]
    sound, damaged = str(tmp_path / name), tmp_path / "damaged"
    write(sound)
    read(sound)
    rng, accepted = random.Random(os.environ.get("OPREG_SEED", "0")), 0
    for _ in range(MUTANTS):
        if name.endswith(".minidb") and rng.random() < 0.7:
            with damaged.open("wb") as stream:  # Without the wait for the disk.
                minidb._put(stream, mutate_a_record(sound, rng))
        else:
            damaged.write_bytes(mutate(Path(sound).read_bytes(), rng))
        with contextlib.suppress(opreg.Error):
            read(str(damaged))
            accepted += 1
    assert accepted < MUTANTS * 0.9


def test_a_damaged_lmdb_raises_only_errors_of_ours(tmp_path):
    records = [(b"%03d" % i, [b"v" * (30 if i % 50 else 5000)]) for i in range(150)]
    write_records(tmp_path, "lmdb", records)
    file, rng = tmp_path / "data.mdb", random.Random(os.environ.get("OPREG_SEED", "0"))
    sound, refused = file.read_bytes(), 0
    for _ in range(3 * MUTANTS):
        damaged = bytearray(sound)
        for _ in range(rng.choice([1, 3, 10])):  # Pages have their structure at the two ends.
            start = rng.randrange(0, len(sound), 4096) + rng.randrange(-100, 160)
            piece = rng.choice([rng.randbytes(1), bytes([rng.randrange(20)]), *EXTREMES[:4]])
            damaged[start % len(sound) : start % len(sound) + len(piece)] = piece
        file.write_bytes(damaged)
        try:
            list(read_records(tmp_path))
        except opreg.Error:
            refused += 1
    assert refused > MUTANTS // 2

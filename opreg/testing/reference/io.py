"""Checkpoints and databases, in temporary folders."""

import os
import tempfile
from typing import Any

import numpy as np

from opreg.graph.operators import CreateOperator
from opreg.graph.tensors import DTYPE_NAMES, Array, array_to_proto
from opreg.io.db.databases import Mode, create_db
from opreg.proto.caffe2_pb2 import TensorProtos
from opreg.runtime.workspace import Workspace
from opreg.testing.cases import Draw
from opreg.testing.records import scenario


def _assert_same(actual: Any, expected: Array) -> None:
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tolist() == expected.tolist()


@scenario(["Save", "Load"], dtypes=list(DTYPE_NAMES.values()))
def round_trip(d: Draw, workspace: Workspace) -> None:
    workspace["x"] = x = d.tensor()
    with tempfile.TemporaryDirectory() as folder:
        db = os.path.join(folder, "saved")
        workspace.run(CreateOperator("Save", "x", [], db=db, chunk_size=d.choice(3, -1, 0, 1)))
        workspace.run(CreateOperator("Load", [], "y", db=db, source_blob_names=["x"]))
    _assert_same(workspace["y"], x)


@scenario(["Checkpoint", "DBExists"])
def saves_on_multiples(d: Draw, workspace: Workspace) -> None:
    step, every = d.integer(0, 12), d.integer(1, 3)
    workspace.update(iter=np.array([step], np.int64), x=d.tensor())
    with tempfile.TemporaryDirectory() as folder:
        pattern = os.path.join(folder, "at_%03d")
        workspace.run(CreateOperator("Checkpoint", ["iter", "x"], [], db=pattern, every=every))
        workspace.run(CreateOperator("DBExists", [], "exists", db_name=pattern % step))
    _assert_same(workspace["exists"], np.array(step % every == 0))


@scenario(["CreateDB", "TensorProtosDBInput"], dtypes=list(DTYPE_NAMES.values()))
def batches_wrap_around(d: Draw, workspace: Workspace) -> None:
    count, batch_size = d.integer(3, 6), d.integer(1, 4)
    shards = d.integer(1, 3)
    shard = d.integer(0, shards - 1)
    data = d.tensor((count, *d.shape(max_rank=2)))
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "data")
        transaction = create_db("minidb", path, Mode.new).new_transaction()
        for i in range(count):
            record = TensorProtos(
                protos=[array_to_proto(data[i, ...]), array_to_proto(np.int32(i))]
            )
            transaction.put(str(i), record.SerializeToString())
        transaction.commit()
        workspace.run(
            CreateOperator("CreateDB", [], "db", db=path, num_shards=shards, shard_id=shard)
        )
        read = CreateOperator("TensorProtosDBInput", "db", ["x", "i"], batch_size=batch_size)
        for rows in np.resize(np.arange(shard, count, shards, dtype=np.int32), (3, batch_size)):
            workspace.run(read)
            _assert_same(workspace["i"], rows)
            _assert_same(workspace["x"], data[rows])

"""Checkpoints, databases and text files, in temporary folders, and queues."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from opreg.graph.operators import CreateOperator
from opreg.graph.tensors import DTYPE_NAMES, Array, array_to_proto
from opreg.io.db.databases import Mode, create_db
from opreg.proto.caffe2_pb2 import TensorProto, TensorProtos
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


@scenario(["CreateBlobsQueue", "CloseBlobsQueue", "EnqueueBlobs", "DequeueBlobs"])
def first_in_first_out(d: Draw, workspace: Workspace) -> None:
    records = [[d.tensor(), d.tensor(dtype=object)] for _ in range(d.integer(1, 3))]
    workspace.run(CreateOperator("CreateBlobsQueue", [], "q", capacity=len(records), num_blobs=2))
    for workspace["a"], workspace["b"] in records:
        workspace.run(CreateOperator("EnqueueBlobs", ["q", "a", "b"], ["a", "b"]))
    workspace.run(CreateOperator("CloseBlobsQueue", "q", []))
    for x, y in records:
        workspace.run(CreateOperator("DequeueBlobs", "q", ["x", "y"]))
        _assert_same(workspace["x"], x)
        _assert_same(workspace["y"], y)


@scenario(["SafeEnqueueBlobs", "SafeDequeueBlobs"])
def closed_queues_report(d: Draw, workspace: Workspace) -> None:
    capacity, count = d.integer(1, 4), d.integer(1, 3)
    parts = [d.tensor((d.size(), 2)) for _ in range(capacity + 1)]
    workspace.run(CreateOperator("CreateBlobsQueue", [], "q", capacity=capacity))
    for i, workspace["x"] in enumerate(parts):
        if i == capacity:
            workspace.run(CreateOperator("CloseBlobsQueue", "q", []))
        workspace.run(CreateOperator("SafeEnqueueBlobs", ["q", "x"], ["x", "stop"]))
        _assert_same(workspace["stop"], np.array(i == capacity))
    for i in range(0, capacity + count, count):
        workspace.run(CreateOperator("SafeDequeueBlobs", "q", ["y", "stop"], num_records=count))
        _assert_same(workspace["stop"], np.array(i >= capacity))
        if i < capacity:
            _assert_same(workspace["y"], np.concatenate(parts[:capacity][i : i + count]))


@scenario(["CreateTextFileReader", "TextFileReaderRead"])
def rows_of_text(d: Draw, workspace: Workspace) -> None:
    numbers, passes, batch_size = d.tensor(d.size()), d.integer(1, 3), d.integer(1, 4)
    types = [TensorProto.STRING, TensorProto.FLOAT]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table")
        path.write_text("".join(f"row {i}\t{float(x)}\n" for i, x in enumerate(numbers)))
        args: Any = {"filename": str(path), "field_types": types, "num_passes": passes}
        workspace.run(CreateOperator("CreateTextFileReader", [], "reader", **args))
        read = CreateOperator("TextFileReaderRead", "reader", ["name", "x"], batch_size=batch_size)
        order = np.tile(np.arange(len(numbers)), passes)
        for start in range(0, len(order) + batch_size, batch_size):
            workspace.run(read)
            rows = order[start : start + batch_size]
            _assert_same(workspace["name"], np.array([b"row %d" % i for i in rows], object))
            _assert_same(workspace["x"], numbers[rows])


@scenario("ImageInput", dtypes=["uint8"])
def central_crops(d: Draw, workspace: Workspace) -> None:
    images = d.tensor((d.size(1, 3), d.size(3, 6), d.size(3, 6), d.choice(3, 1)), 0, 255)
    crop, (count, height, width, channels) = d.size(1, 3), images.shape
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "data")
        transaction = create_db("minidb", path, Mode.new).new_transaction()
        for i, pixels in enumerate(images):
            raw = TensorProto(
                data_type=TensorProto.BYTE, dims=pixels.shape, byte_data=pixels.tobytes()
            )
            record = TensorProtos(protos=[raw, array_to_proto(np.int32(i))])
            transaction.put(str(i), record.SerializeToString())
        transaction.commit()
        workspace.run(CreateOperator("CreateDB", [], "db", db=path))
        args: Any = {"crop": crop, "minsize": 3, "color": channels == 3, "mean": 8.0, "std": 4.0}
        workspace.run(
            CreateOperator("ImageInput", "db", ["x", "i"], batch_size=count, is_test=1, **args)
        )
    top, left = (height - crop) // 2, (width - crop) // 2
    crops = images[:, top : top + crop, left : left + crop].astype(np.float32)
    _assert_same(workspace["x"], (crops - 8) / 4)
    _assert_same(workspace["i"], np.arange(count, dtype=np.int32))

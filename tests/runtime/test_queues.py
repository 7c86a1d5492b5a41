"""Queues between threads: waiting, closing, interrupting, and losing no record."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opreg
from opreg import core
from opreg.core import CreateOperator
from opreg.runtime.plans import run_plan

ENQUEUE = CreateOperator("EnqueueBlobs", ["q", "next"], "next")
DEQUEUE = CreateOperator("DequeueBlobs", "q", "x")
CLOSE = CreateOperator("CloseBlobsQueue", "q", [])


def with_queue(*records, capacity=2):
    ws = opreg.Workspace({"true": True})
    ws.run(CreateOperator("CreateBlobsQueue", [], "q", capacity=capacity))
    for ws["next"] in records:
        ws.run(ENQUEUE)
    return ws


def net_of(name, *ops):
    net = core.Net(name)
    net.Proto().op.extend(ops)
    return net


def once_waiting(ws, action):
    """Return a net that marks a blob, and start a thread that acts once it can see the mark."""

    def watch():
        while "started" not in ws:
            pass
        action()

    threading.Thread(target=watch, daemon=True).start()
    return CreateOperator("ConstantFill", [], "started")


def test_a_producer_and_a_consumer_share_a_workspace():
    ws = with_queue()
    ws["next"] = np.int64([0])
    producer = ws.create_net([CreateOperator("Iter", "next", "next"), ENQUEUE])
    consumer, seen = ws.create_net(DEQUEUE), []
    with ThreadPoolExecutor(1) as pool:
        filling = pool.submit(producer.run, 50)
        for _ in range(50):
            consumer.run()
            seen += ws["x"].tolist()
        filling.result()
    assert seen == list(range(1, 51))  # Though the producer changes its blob in place.


def test_threads_that_wait_in_one_net_each_get_a_record():
    ws = with_queue()
    ws.update(next=np.float32(1), total=np.float32(0))
    consumer = ws.create_net([DEQUEUE, CreateOperator("Add", ["total", "x"], "total")])
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(consumer.run, 10) for _ in range(3)]
        ws.create_net(ENQUEUE).run(30)
    assert [run.result() for run in runs] == [None] * 3 and ws["total"] == 30


@pytest.mark.parametrize("outer", ["If", "Python"])
def test_a_wait_in_a_nested_net_frees_the_workspace(outer):
    ws = with_queue()
    ws["next"] = 7
    net = net_of("outer", once_waiting(ws, lambda: ws.run(ENQUEUE)))
    if outer == "If":
        net.If("true", [], then_net=net_of("inner", DEQUEUE).Proto())
    else:
        net.Python(lambda inputs, outputs: ws.run(DEQUEUE))([], [])
    ws.run(net)
    assert ws["x"] == 7


@pytest.mark.parametrize(("op", "state"), [(DEQUEUE, "empty"), (ENQUEUE, "full")])
def test_closing_ends_a_wait(op, state):
    ws = with_queue(*[1, 2] * (state == "full"))
    with pytest.raises(opreg.Error, match=f"'q' is closed and {state}"):
        ws.run([once_waiting(ws, lambda: ws.run(CLOSE)), op])


def test_cancelling_ends_a_wait_and_spares_later_runs():
    ws = with_queue()
    net = ws.create_net([once_waiting(ws, lambda: net.cancel()), DEQUEUE])
    with pytest.raises(opreg.Error, match="was cancelled"):
        net.run()
    ws["next"] = 7
    ws.run(ENQUEUE)
    net.run()
    assert ws["x"] == 7


def test_ctrl_c_ends_a_wait_and_loses_nothing():
    ws, main = with_queue([1], [2]), threading.get_ident()
    joining = CreateOperator("SafeDequeueBlobs", "q", ["x", "stop"], num_records=3)
    with pytest.raises(KeyboardInterrupt):
        ws.run([once_waiting(ws, lambda: signal.pthread_kill(main, signal.SIGINT)), joining])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ws.run, [CLOSE, joining]).result()
    assert ws["x"].tolist() == [1, 2]


def test_a_failed_step_ends_the_waits_of_its_plan():
    failing = net_of("failing", CreateOperator("Not", "true", "false"))
    failing.Assert("false", [])
    steps = [core.execution_step(net.Name(), net) for net in (net_of("waiting", DEQUEUE), failing)]
    plan = core.Plan("plan")
    plan.AddStep(core.execution_step("both", steps, concurrent_substeps=True))
    with pytest.raises(opreg.Error, match="Assert"):
        run_plan(with_queue(), plan.Proto())


def test_records_that_cannot_be_joined_stay_in_the_queue():
    ws = with_queue(np.zeros((1, 2)), np.zeros((1, 3)))
    with pytest.raises(opreg.Error, match=r"cannot join float64\[1, 2\] and float64\[1, 3\]"):
        ws.run(CreateOperator("SafeDequeueBlobs", "q", ["x", "stop"], num_records=2))
    ws.run(DEQUEUE)
    assert ws["x"].shape == (1, 2)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (CreateOperator("DequeueBlobs", "q", "x", timeout_secs=0.01), "empty after 0.01 seconds"),
        (CreateOperator("DequeueBlobs", "q", ["x", "y"]), "has 1 blobs, got 2"),
        (CreateOperator("EnqueueBlobs", ["q", "true"], "y"), "begin with the enqueued blobs"),
        (CreateOperator("CreateBlobsQueue", [], "q", capacity=0), "capacity must be at least 1"),
        (CreateOperator("Save", "q", [], db="saved"), r"cannot be saved \(BlobsQueue\)"),
    ],
)
@pytest.mark.usefixtures("in_a_temporary_folder")
def test_refusals(op, message):
    with pytest.raises(opreg.Error, match=message):
        with_queue().run(op)

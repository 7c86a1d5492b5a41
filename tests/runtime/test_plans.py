import threading

import numpy as np
import pytest

import opreg
from opreg import core, workspace
from opreg.core import Plan, execution_step
from opreg.graph.plans import MAX_DEPTH
from opreg.io import load_net, load_plan, save_net


def counter(blob, limit=None):
    """Return a net that adds one to a blob, and sets "done" when it reaches `limit`."""
    workspace.FeedBlob(blob, np.int64(0))
    net = core.Net(f"count_{blob}")
    net.Add([blob, net.Const(np.int64(1))], blob)
    if limit is not None:
        net.GE([blob, net.Const(np.int64(limit))], "done")
    return net


def counts(*blobs):
    return [int(workspace.FetchBlob(blob)) for blob in blobs]


def failing():
    net = core.Net("failing")
    net.Add([net.Const([1, 2]), net.Const([1, 2, 3])], "sum")
    return net


@pytest.mark.parametrize("file", ["plan.pb", "plan.pbtxt"])
def test_nested_steps_through_a_file(file, tmp_path):
    init, use = core.Net("init"), core.Net("use")
    use.Add([init.Const(np.int64(10), "ten"), "b"], "b")
    plan = Plan("plan")
    plan.AddStep(core.ExecutionStep("first", init))
    inner = execution_step("inner", [counter("a"), counter("b")], num_iter=3)
    plan.AddStep(execution_step("outer", [inner, use], num_iter=2))
    save_net(plan, tmp_path / file)
    assert load_plan(tmp_path / file) == plan.Proto()
    assert workspace.RunPlan((tmp_path / file).read_bytes())
    assert counts("a", "b") == [6, 26]
    with pytest.raises(opreg.Error, match="it is a PlanDef, not a NetDef"):
        load_net(tmp_path / file)


def test_the_stop_blob_is_read_after_each_net():
    workspace.RunPlan(execution_step("s", [counter("a", 4), counter("b")], should_stop_blob="done"))
    assert counts("a", "b") == [4, 3]
    workspace.RunPlan(execution_step("s", counter("a", 4), should_stop_blob="done", only_once=True))
    assert counts("a") == [1]


def test_concurrent_steps_and_reports():
    steps = [execution_step(blob, counter(blob), 50, num_concurrent_instances=3) for blob in "ab"]
    steps.append(execution_step("timed", counter("timed"), run_every_ms=10**7))
    reporting = {"report_net": counter("reports"), "report_interval": 10**4}
    workspace.RunPlan(execution_step("all", steps, 2, concurrent_substeps=True, **reporting))
    assert counts("a", "b", "timed", "reports") == [300, 300, 1, 1]


def test_an_error_stops_the_other_threads():
    steps = [execution_step("endless", counter("a"), 10**12), execution_step("bad", failing())]
    with pytest.raises(opreg.Error, match="of net 'failing"):
        workspace.RunPlan(execution_step("all", steps, concurrent_substeps=True))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"network": ["absent"]}, "the net 'absent', which the plan lacks"),
        ({"num_iter": -1}, "negative"),
        ({"only_once": True, "num_iter": 2}, "only_once"),
        ({"num_concurrent_instances": 10**6}, "limit"),
    ],
)
def test_a_plan_is_checked_before_it_runs(fields, message):
    plan = Plan(execution_step("good", counter("a"))).Proto()
    plan.execution_step.add(name="bad", **fields)
    with pytest.raises(opreg.Error, match=f"step 'bad' .*{message}"):
        workspace.RunPlan(plan)
    assert counts("a") == [0]


def test_a_stop_blob_must_be_one_bool():
    with pytest.raises(opreg.Error, match="'typo' is not in the workspace"):
        workspace.RunPlan(execution_step("s", counter("a"), should_stop_blob="typo"))
    with pytest.raises(opreg.Error, match="must be one bool, got int64"):
        workspace.RunPlan(execution_step("s", counter("a"), should_stop_blob="a"))


def test_a_step_cannot_change_once_it_is_copied():
    step = execution_step("s", counter("a"))
    Plan(step)
    with pytest.raises(opreg.Error, match="cannot change"):
        step.SetIter(2)


def test_a_thread_that_cannot_start_stops_the_others(monkeypatch):
    started, start = [], threading.Thread.start

    def start_two(thread):
        if len(started) == 2:
            raise RuntimeError("can't start new thread")
        started.append(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_two)
    with pytest.raises(opreg.Error, match="refused the plan a thread"):
        workspace.RunPlan(execution_step("s", counter("a"), 10**12, num_concurrent_instances=5))
    at_the_end = counts("a")
    for thread in started:
        thread.join()
    assert counts("a") == at_the_end


def test_steps_nest_up_to_a_limit():
    step = execution_step("s", counter("a"))
    for _ in range(MAX_DEPTH - 1):
        step = execution_step("s", step)
    workspace.RunPlan(Plan(step).Proto().SerializeToString())
    assert counts("a") == [1]
    with pytest.raises(opreg.Error, match=f"more than {MAX_DEPTH} deep"):
        execution_step("s", step)
    plan = Plan("by_hand").Proto()
    inner = plan.execution_step.add()
    for _ in range(2000):
        inner = inner.substep.add()
    with pytest.raises(opreg.Error, match=f"more than {MAX_DEPTH} deep"):
        workspace.RunPlan(plan)


def test_two_nets_of_one_name_are_refused():
    first, second = counter("a"), counter("b")
    second.Proto().name = first.Name()
    with pytest.raises(opreg.Error, match="two different nets"):
        execution_step("s", [first, second])
    plan = Plan(execution_step("s", first))
    with pytest.raises(opreg.Error, match="two different nets"):
        plan.AddStep(execution_step("t", second))


def test_the_setters_build_what_execution_step_does():
    net, report = counter("a"), counter("b")
    net.add_attribute("tag", 1)
    inner, step = execution_step("inner", net), core.ExecutionStep("s")
    step.AddSubstep(inner).SetIter(1)
    step.SetShouldStopBlob("done")
    step.SetOnlyOnce(True)
    step.SetConcurrentSubsteps(True)
    step.SetNumConcurrentInstances(2)
    step.SetCreateWorkspace(True)
    step.RunEveryMillis(5)
    step.SetReportNet(report, 3)
    expected = execution_step("s", inner, 1, report, 3, True, "done", True, 2, True, 5)
    assert step.Proto() == expected.Proto()
    assert (step.Name(), step.Substeps(), step.get_net(net.Name())) == ("s", [inner], net)
    plan = Plan(step)
    assert (plan.Steps(), plan.Nets()) == ([step], [net, report])
    assert plan.get_all_attributes("tag") == [1]
    with core.NameScope("outer"):
        assert core.scoped_execution_step("s", net).Name() == "outer/s"

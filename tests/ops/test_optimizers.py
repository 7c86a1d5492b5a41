"""What the optimizers' records cannot say: large batches, rounding, and refusals."""

import ml_dtypes
import numpy as np
import pytest

import opreg
from opreg import core
from opreg.graph.schema import schema_of
from opreg.testing import assert_close, backends
from opreg.testing.reference.optimizers import schedules
from opreg.testing.tolerances import assert_same

HALVES = [np.float16, ml_dtypes.bfloat16]
SPARSE_OF = {
    "SGD": "SparseSGD",
    "MomentumSGDUpdate": "SparseMomentumSGDUpdate",
    "LarsUpdate": "SparseLars",
    "Wngrad": "SparseWngrad",
    "Storm": "SparseStorm",
    "Adadelta": "SparseAdadelta",
    "Adagrad": "SparseAdagrad",
    "RowWiseAdagrad": "RowWiseSparseAdagrad",
    "RmsPropUpdate": "SparseRmsProp",
    "Ftrl": "SparseFtrl",
    "Adam": "SparseAdam",
    "AdamW": "SparseAdamW",
    "RowWiseAdam": "RowWiseSparseAdam",
    "SmartDecayAdam": "SmartDecaySparseAdam",
    "DecayAdagrad": "SparseDecayAdagrad",
}
SPARSE = list(SPARSE_OF.values())
USE_NORMS = {"SparseLars", "SparseWngrad", "SparseStorm"}
FUSED = "SparseAdagradFusedWithSparseLengthsWeightedSumGradient"


def problem(name, rows=50, width=19, count=40, dtype=np.float32, state_dtype=None):
    """Return blobs for every form of a rule, with indices that repeat as real ones do."""
    rng = np.random.default_rng(0)
    shapes = {"n_z": (rows, width, 2), "seq_b": 1, "grad_sq_sum": 1}
    if "RowWise" in name:
        shapes["moment_2" if "Adam" in name else "moment"] = rows
    blobs = {
        state: rng.uniform(0.5, 1, shapes.get(state, (rows, width))).astype(state_dtype or dtype)
        for state in updated(name)
    }
    return blobs | {
        "param": rng.uniform(-1, 1, (rows, width)).astype(dtype),
        "last_seen": rng.integers(0, 4, rows),
        "indices": rng.zipf(1.2, count) % rows,
        "grad": rng.uniform(-1, 1, (count, width)).astype(np.float32),
        "lengths": np.ones(count, np.int32),
        "weights": np.ones(count, np.float32),
        "lr": np.float32([-0.05]),
        "iter": np.int64([5]),
    }


def updated(name):
    schema = schema_of(name)
    outputs = [port.name.removeprefix("output_") for port in schema.outputs[: schema.min_outputs]]
    return [output for output in outputs if output != "grad"]


def operator(name, seed=None, **args):
    schema = schema_of(name)
    inputs = [port.name for port in schema.inputs[: schema.min_inputs]]
    outputs = ["step"] * (schema.min_outputs - len(updated(name))) + updated(name)
    op = core.CreateOperator(name, inputs, outputs, **args)
    if seed is not None:
        op.device_option.random_seed = seed
    return op


def step(name, blobs, times=1, **args):
    workspace = opreg.Workspace(blobs)
    workspace.create_net(operator(name, **args)).run(times)
    return {blob: workspace[blob] for blob in updated(name)}


def assert_all_same(actual, expected):
    for blob in expected:
        assert_same(actual[blob], expected[blob], blob)


def assert_all_close(actual, expected):
    for blob in expected:
        assert_close(actual[blob], expected[blob], blob)


@pytest.mark.parametrize("name", [*SPARSE_OF, *SPARSE, FUSED])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_state_of_integers_becomes_float32(name, dtype):
    blobs = problem(name, rows=40)
    states = [state for state in updated(name) if state not in ("param", "last_seen")]

    def from_twos(dtype):
        return step(name, blobs | {x: np.full(blobs[x].shape, 2, dtype) for x in states}, times=2)

    assert_all_same(from_twos(dtype), from_twos(np.float32))


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_large_batches_are_the_same_on_any_number_of_threads(name, dtype):
    blobs = problem(name, rows=700, count=3000, dtype=dtype, state_dtype=ml_dtypes.bfloat16)
    results = []
    for threads in (1, 2, 5):
        with backends.Backend(threads=threads).active():
            results.append(step(name, blobs, seed=3, stochastic_rounding=1, weight_decay=0.1))
    for result in results[1:]:
        assert_all_same(result, results[0])


@pytest.mark.parametrize("name", [name for name in SPARSE if name not in USE_NORMS])
def test_duplicates_apply_in_order(name):
    blobs = problem(name, rows=40, count=1200, dtype=np.float16, state_dtype=np.float32)
    with backends.SEVERAL_THREADS.active():
        together = step(name, blobs, weight_decay=0.1)
    workspace = opreg.Workspace(blobs)
    net = workspace.create_net(operator(name, weight_decay=0.1))
    for index, grad in zip(blobs["indices"], blobs["grad"], strict=True):
        workspace.update(indices=index[None], grad=grad[None])
        net.run()
    assert_all_same(workspace, together)


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.parametrize("dtype", HALVES)
def test_a_step_in_half_precision_is_the_float32_step_rounded(name, dtype, instruction_set):
    """Rows are narrower than a vector, whole vectors, and ragged."""
    for width in (3, 32, 37):
        blobs = problem(name, width=width, dtype=dtype)
        blobs |= {"indices": np.arange(40)[::-1], "lr": np.float32([-0.5])}
        wide = {blob: x.astype(np.float32) for blob, x in blobs.items() if x.dtype == dtype}
        expected = step(name, blobs | wide)
        assert_all_close(
            step(name, blobs), {blob: x.astype(blobs[blob].dtype) for blob, x in expected.items()}
        )


@pytest.mark.parametrize(("dense", "sparse"), SPARSE_OF.items())
def test_dense_is_sparse_on_every_row(dense, sparse):
    blobs = problem(dense, rows=1500, width=401, count=1500) | {"indices": np.arange(1500)}
    assert_all_close(step(dense, blobs), step(sparse, blobs))


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.parametrize("lookup", ["Sum", "Mean", "WeightedSum"])
def test_fused_is_the_lookups_gradient_then_sparse(name, lookup):
    rng = np.random.default_rng(1)
    lengths = rng.integers(0, 9, 400)
    bags = np.repeat(np.arange(400), lengths)
    blobs = problem(name, rows=9000, count=len(bags))
    blobs["indices"] = rng.integers(0, 9000, len(bags))
    weights, dy = rng.random(len(bags), np.float32), blobs["grad"][:400]
    factors = {"Sum": 1.0, "Mean": 1 / lengths[bags, None], "WeightedSum": weights[:, None]}
    expected = step(name, blobs | {"grad": (dy[bags] * factors[lookup]).astype(np.float32)})
    fused = blobs | {"grad": dy, "lengths": lengths, "weights": weights}
    assert_all_close(step(f"{name}FusedWithSparseLengths{lookup}Gradient", fused), expected)


@pytest.mark.parametrize("name", [*SPARSE_OF, *SPARSE])
def test_a_scaled_loss_gives_the_same_update(name):
    blobs = problem(name, count=50)
    scaled = blobs | {"grad": blobs["grad"] * 1024}
    assert_all_same(
        step(name, scaled, loss_scale=1024.0, weight_decay=0.1), step(name, blobs, weight_decay=0.1)
    )


@pytest.mark.parametrize("name", SPARSE)
def test_a_bad_index_is_named_and_nothing_is_written(name):
    blobs = problem(name, count=3000)
    blobs["indices"][-1] = 50
    workspace = opreg.Workspace(blobs)
    with pytest.raises(opreg.Error, match=r"has 50 at position 2999.*\[0, 50\)"):
        workspace.run(operator(name))
    assert_all_same(workspace, blobs)


@pytest.mark.parametrize(
    ("name", "changes", "args", "message"),
    [
        ("SparseAdam", {"moment_2": np.zeros((19, 50), "f4")}, {}, "moment_2 must have the shape"),
        ("SparseAdam", {"grad": np.zeros((39, 19), "f4")}, {}, r"grad must.*\[40, 19\], got \[39"),
        ("SparseAdam", {"iter": np.int64([-1])}, {}, "iter must be from 0"),
        ("SparseAdam", {"lr": np.zeros(2, "f4")}, {}, "lr must have 1 element"),
        ("SparseAdam", {}, {"beta1": 1.0}, "'beta1' must be at least 0 and below 1, got 1"),
        ("SparseAdam", {}, {"epsilon": float("nan")}, "'epsilon' must be finite"),
        ("SparseAdam", {}, {"loss_scale": 0.0}, "'loss_scale' must not be 0"),
        ("SparseFtrl", {"n_z": np.zeros((50, 19), "f4")}, {}, r"n_z must have shape \[50, 19, 2\]"),
        ("RowWiseSparseAdagrad", {"moment": np.zeros(49, "f4")}, {}, "moment must have 50"),
        (FUSED, {"lengths": np.full(40, 2)}, {}, "lengths must add up to 40, got 80"),
        (FUSED, {"weights": np.zeros(39, "f4")}, {}, "weights must have the shape of indices"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(name, changes, args, message):
    blobs = problem(name) | changes
    workspace = opreg.Workspace(blobs)
    with pytest.raises(opreg.Error, match=message):
        workspace.run(operator(name, **args))
    assert_all_same(workspace, blobs)


@pytest.mark.parametrize("name", SPARSE)
def test_no_indices_change_nothing(name):
    blobs = problem(name, count=0)
    assert_all_same(blobs, step(name, blobs))


def test_indices_may_have_any_rank():
    blobs = problem("SparseAdadelta")
    grid = {"indices": blobs["indices"].reshape(5, 8), "grad": blobs["grad"].reshape(5, 8, -1)}
    assert_all_same(step("SparseAdadelta", blobs | grid), step("SparseAdadelta", blobs))


def test_a_step_touches_only_its_rows_of_a_table_on_disk(tmp_path):
    """The two tables would need 16 GiB if anything visited all their rows."""
    rows, workspace = 2**26, opreg.Workspace(problem("SparseAdagrad", width=64, count=3))
    for name in ("param", "moment"):
        workspace.share(name, np.memmap(tmp_path / name, np.float16, "w+", shape=(rows, 64)))
    workspace["indices"] = np.array([rows - 1, 0, rows // 2])
    workspace.run(operator("SparseAdagrad", epsilon=0.0))
    table = np.memmap(tmp_path / "param", np.float16, "r", shape=(rows, 64))
    assert_close(table[workspace["indices"]], -0.05 * np.sign(workspace["grad"]))
    for file in list(tmp_path.iterdir()):
        used = file.stat().st_blocks * 512
        file.unlink()
        assert used < 2**26


def descent(start, grad, dtype, size=4001):
    full = {"param": np.full(size, start, dtype), "grad": np.full(size, grad, np.float32)}
    return full | {"lr": np.float32([-1])}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("instruction_set", opreg.instruction_sets())
def test_small_steps_add_up_only_with_stochastic_rounding(dtype, instruction_set):
    blobs = descent(1, 1e-4, dtype)
    with backends.Backend(instruction_set).active():
        nearest = step("SGD", blobs, 1000)["param"]
        random = step("SGD", blobs, 1000, seed=0, stochastic_rounding=1)["param"]
    assert (nearest == 1).all()
    assert random.astype(float).mean() == pytest.approx(0.9, abs=2e-3)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("value", [0.3, -1.0004, 0.9999, 1e-8, -3e-6, 6.1e-5, 60001])
def test_rounding_picks_a_neighbour_without_bias(dtype, value):
    blobs = descent(0, -value, dtype, size=100_000)
    result = step("SGD", blobs, seed=1, stochastic_rounding=1)["param"]
    low, high = np.unique(result.astype(float))
    assert low < value < high
    assert np.ptp(result.view(np.uint16) & 0x7FFF) == 1
    assert result.astype(float).mean() == pytest.approx(value, abs=0.01 * (high - low))


@pytest.mark.parametrize("dtype", HALVES)
def test_rounding_keeps_what_is_exact(dtype):
    param = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        param = param[np.isfinite(param.astype(np.float32))]
    blobs = descent(0, 0, dtype, len(param)) | {"param": param}
    assert (step("SGD", blobs, stochastic_rounding=1)["param"] == param).all()
    blobs["grad"] = np.uint32([0x7FFFFFFF, 0x7F800000, 0xFF800000]).view(np.float32)
    result = step("SGD", blobs | {"param": param[:3]}, stochastic_rounding=1)["param"]
    np.testing.assert_equal(result.astype(np.float32), [np.nan, -np.inf, np.inf])


@pytest.mark.parametrize(
    ("name", "state"), [("Adagrad", "moment"), ("RowWiseAdagrad", "moment"), ("Ftrl", "n_z")]
)
def test_states_are_rounded_stochastically_too(name, state):
    blobs = problem(name, rows=500, width=3, count=500, dtype=ml_dtypes.bfloat16)
    blobs |= {state: np.ones_like(blobs[state]), "grad": np.full((500, 3), 0.03, np.float32)}
    result = step(name, blobs, 200, seed=0, stochastic_rounding=1)[state].astype(float)
    squares = result[..., 0] if state == "n_z" else result
    assert squares.mean() == pytest.approx(1 + 200 * 0.03**2, abs=0.01)


def test_rounding_follows_the_seed_however_it_is_run():
    blobs = descent(1, 1e-4, np.float16)
    workspace = opreg.Workspace(blobs)
    for _ in range(20):
        workspace.run(operator("SGD", seed=7, stochastic_rounding=1))
    for backend in [backends.SEVERAL_THREADS, *backends.other_instruction_sets()]:
        with backend.active():
            assert_all_same(workspace, step("SGD", blobs, 20, seed=7, stochastic_rounding=1))
    other = step("SGD", blobs, 20, seed=8, stochastic_rounding=1)
    assert (other["param"] != workspace["param"]).any()


@pytest.mark.parametrize("name", ["SparseAdam", "SparseAdadelta", "SparseRmsProp"])
def test_a_zero_gradient_on_zero_float16_state_changes_nothing(name):
    blobs = problem(name, dtype=np.float16)
    blobs |= {blob: blobs[blob] * 0 for blob in ["grad", *updated(name)[1:]]}
    assert_all_close(step(name, blobs, epsilon=1e-8), {blob: blobs[blob] for blob in updated(name)})


def learning_rates(iterations, **args):
    workspace = opreg.Workspace({"iter": np.int64([0])})
    net = workspace.create_net(core.CreateOperator("LearningRate", "iter", "lr", **args))
    for i in iterations:
        workspace["iter"] = np.int64([i])
        net.run()
        yield workspace["lr"]


@pytest.mark.parametrize("policy", schedules.POLICIES)
def test_every_iteration_of_every_policy(policy):
    args = schedules.POLICIES[policy]
    expected = [-0.5 * schedules.factor(i, -0.5, policy, **args) for i in range(50)]
    assert_close(list(learning_rates(range(50), base_lr=-0.5, policy=policy, **args)), expected)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"policy": "cosin"}, "unknown policy 'cosin'; did you mean 'cosine'"),
        ({"policy": "step", "gamma": 0.5}, "'stepsize' must be a whole number of at least 1"),
        ({"policy": "inv", "gamma": -0.5, "power": 0.5}, "'gamma' must not be negative"),
        ({"policy": "poly", "max_iter": 5, "power": -1.0}, "'power' must not be negative"),
        ({"policy": "exp", "gamma": 3e38, "base_lr": 2.0}, "no finite rate at iteration 1"),
        ({"policy": "alter"}, "'active_period' is required"),
        ({"policy": "composite", "sub_policy_num_iters": [3]}, "'sub_policy_0_policy' is required"),
    ],
)
def test_a_bad_policy_is_refused(args, message):
    with pytest.raises(opreg.Error, match=message):
        list(learning_rates([1], **{"base_lr": 1.0} | args))


def test_a_misspelt_policy_argument_draws_a_warning():
    with pytest.warns(opreg.OpregWarning, match="'gama'; did you mean 'gamma'"):
        list(learning_rates([1], base_lr=1.0, policy="exp", gama=0.5))


def test_an_argument_of_another_policy_draws_a_warning():
    with pytest.warns(opreg.OpregWarning, match="'exp' ignores the argument 'stepsize'"):
        list(learning_rates([1], base_lr=1.0, policy="exp", gamma=0.5, stepsize=3))
    parts = schedules.POLICIES["composite"] | {"sub_policy_0_power": 2.0}
    with pytest.warns(opreg.OpregWarning, match="ignores the argument 'sub_policy_0_power'"):
        list(learning_rates([1], base_lr=1.0, policy="composite", **parts))


@pytest.mark.parametrize("policy", sorted(schedules.POLICIES.keys() - {"composite"}))
def test_the_schema_lists_the_arguments_of_each_policy(policy):
    listed = schema_of("LearningRate").traits[f"policy:{policy}"]
    assert set(listed.split()) == set(schedules.POLICIES[policy])


def test_schedules_hold_their_last_rate():
    rising = {"num_iter_1": 2, "num_iter_2": 4, "multiplier_1": 1.0, "multiplier_2": 3.0}
    assert list(learning_rates([0, 3, 4, 99], base_lr=1.0, policy="slope", **rising)) == [
        1,
        2,
        3,
        3,
    ]
    shrinking = {"min_lr": 0.25, "period": 4, "t_mult": 0.5, "lr_shrink": 1.0}
    assert list(learning_rates([8, 99], base_lr=1.0, policy="cosine", **shrinking)) == [0.25] * 2


def test_iter_without_an_input_counts_from_zero():
    workspace = opreg.Workspace()
    workspace.create_net(core.CreateOperator("Iter", [], "count")).run(3)
    assert workspace["count"].tolist() == [3]

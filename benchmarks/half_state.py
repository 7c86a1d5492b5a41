"""How far each rule ends up from its float32 course when its state is kept in bfloat16.

The parameter stays float32, so the figures show the state's part alone. Each is the mean error of
the distance that an element travels in 100,000 steps, relative to that with float32 state. The
gradients are noisy, and their size goes from 1e-5 in the first row to 1e3 in the last.
"""

import numpy as np

import opreg
from opreg import optimizer
from opreg.initializers import Initializer
from opreg.model_helper import ModelHelper

SIZES, WIDTH, STEPS = [1e-5, 1e-2, 1, 1e3], 32, 100_000
RULES = {
    "sgd, with momentum": ("sgd", {"momentum": 0.9}),
    "adadelta": ("adadelta", {}),
    "adagrad": ("adagrad", {}),
    "adam": ("adam", {}),
    "adam, rectified": ("adam", {"enableRAdam": True}),
    "adam, row-wise": ("adam", {"rowWise": True}),
    "adam, smart decay": ("adam", {"use_smart_decay": True}),
    "adamw": ("adamw", {}),
    "decay_adagrad": ("decay_adagrad", {"beta1": 0.9}),
    "lars": ("lars", {}),
    "rms_prop": ("rms_prop", {"momentum": 0.9}),
    "storm": ("storm", {}),
    "ftrl": ("ftrl", {}),
}


def distances(rule: str, state_dtype: str) -> np.ndarray:
    name, options = RULES[rule]
    model, shape = ModelHelper("model"), [len(SIZES), WIDTH]
    start = 1.0 if name == "lars" else 0.0  # Its steps are in proportion to the parameter.
    table = model.create_param("table", shape, Initializer("ConstantFill", value=start))
    noise = model.GaussianFill([], "noise", shape=shape, mean=1.0, std=1.0)
    model.AddGradientOperators({model.Gather([table, "ids"]): model.Mul([noise, "sizes"])})
    rate = {"alpha" if name == "ftrl" else "base_learning_rate": 0.1 if name == "storm" else 1e-3}
    built = getattr(optimizer, f"build_{name}")(model, **rate, **options)
    # Where one norm sets the rate of all the rows, the small ones would not move at all.
    sizes = np.float32(np.c_[SIZES]) ** (name not in ("lars", "storm"))
    workspace = opreg.Workspace({"ids": np.arange(len(SIZES)), "sizes": sizes}, seed=0)
    workspace.run(model.param_init_net)
    # Narrowed here, since a builder refuses it for a rule that fails this very measure.
    for state in built.get_auxiliary_parameters().local:
        if workspace[state].ndim >= 2:
            workspace[state] = opreg.ops.Cast(workspace[state], to=state_dtype)
    workspace.create_net(model.net).run(STEPS)
    return workspace["table"] - start


def errors(rule: str) -> np.ndarray:
    """Return the mean relative error for each size of gradient."""
    exact = distances(rule, "float")
    return np.abs(distances(rule, "bfloat16") / exact - 1).mean(1)


def main() -> None:
    print("| Builder | Error |\n|---|---|")
    for rule in RULES:
        print(f"| {rule} | {errors(rule).max():.1%} |")


if __name__ == "__main__":
    main()

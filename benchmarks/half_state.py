"""How far an optimizer ends up from its float32 course when its state is kept in half precision.

The parameter stays float32, so the figures show the state's part alone. Each is the distance
travelled in 2,000 steps of noisy gradients of one size, over the distance with float32 state.
"""

import ml_dtypes
import numpy as np

import opreg
from opreg import core

SIZES = [1e-5, 1e-4, 1e-3, 1e-2, 1, 1e2, 1e3]
STEPS, WIDTH = 2000, 256
RULES = {"Adadelta": ["a", "b"], "Adagrad": ["a"], "Adam": ["a", "b"]}


def distances(rule: str, dtype: type, stochastic: bool) -> np.ndarray:
    rng, shape = np.random.default_rng(0), (len(SIZES), WIDTH)
    updated = ["param", *RULES[rule]]
    workspace = opreg.Workspace({name: np.zeros(shape, dtype) for name in updated}, seed=0)
    zeros = np.zeros(shape, np.float32)
    workspace.update(param=zeros, grad=zeros, lr=np.float32([1]), iter=np.int64([0]))
    inputs = [*updated, "grad", "lr", *["iter"] * (rule == "Adam")]
    update = core.CreateOperator(rule, inputs, updated, stochastic_rounding=stochastic)
    net = workspace.create_net([update, core.CreateOperator("Iter", "iter", "iter")])
    for _ in range(STEPS):
        workspace["grad"] = np.float32(rng.normal(1, 1, shape) * np.c_[SIZES])
        net.run()
    return workspace["param"].mean(1)


def main() -> None:
    print("| Rule | State | Rounding |", " | ".join(f"{size:g}" for size in SIZES), "|")
    print("|---" * (3 + len(SIZES)) + "|")
    for rule in RULES:
        exact = distances(rule, np.float32, False)
        for dtype in (np.float16, ml_dtypes.bfloat16):
            for rounding in ("nearest", "stochastic"):
                ratios = distances(rule, dtype, rounding == "stochastic") / exact
                cells = [rule, np.dtype(dtype).name, rounding, *(f"{x:.2f}" for x in ratios)]
                print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()

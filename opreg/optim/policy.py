"""How state is stored and results are rounded, so that halves learn what float32 learns."""

from opreg.errors import Error
from opreg.optim.rules import Rule

SEED = 0
FIRST_DEVIATION = 0.02  # Of a growing table's first values, by default.


def check_state_dtype(rule: Rule, dtype: str, stochastic_rounding: bool) -> None:
    """Refuse state with which the rule would drift from its float32 course."""
    if dtype == "float32":
        return
    if dtype != "bfloat16":
        why = ": in float16, sums of squares underflow and overflow" * (dtype == "float16")
        raise Error(f"state_dtype must be float32 or bfloat16, got {dtype}{why}")
    if rule.needs_float32_state:
        raise Error(f"state_dtype must be float32 for {rule.name}, which drifts in bfloat16")
    if not stochastic_rounding:
        raise Error("bfloat16 state needs stochastic_rounding, or its sums stop growing")


def state_dtype(kind: str, asked: str) -> str:
    """Return the type of one kind of state. Halving one number for each row would save little."""
    return {"row": "float32", "tensor": "float32", "row_count": "int64"}.get(kind, asked)


def check_seed(seed: int) -> None:
    if not isinstance(seed, int) or not 0 <= seed < 2**31:
        raise Error(f"seed must be an integer from 0 to 2**31 - 1, got {seed!r}")


def first_noise(seed: int) -> int:
    """Return the number that, plus the count of steps, decides a step's rounding."""
    return seed << 32


def sample_shape(width: int) -> list[int]:
    """Return the shape of the sample from which a growing table's first values are drawn."""
    return [max(2**16 // max(width, 1), 64), width]

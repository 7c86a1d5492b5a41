"""examples/dlrm.py on two ranks against one, each of one thread.

python -m benchmarks.distributed [OPTIONS OF THE EXAMPLE]

The limit is two ranks that exchange nothing, and only wait for each other after each step.
"""

import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples/dlrm.py"
LAUNCHER = Path(sys.executable).with_name("mpiexec.gforker")


IN_STEP = f"""
import runpy, types, opreg.distributed
def only_wait(model):
    model.net.Barrier([], [])
    return types.SimpleNamespace(convert=lambda net: net)
opreg.distributed.parallelize = only_wait
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""
JOBS = {"one rank": (1, EXAMPLE), "two ranks": (2, EXAMPLE), "the limit": (2, "-c", IN_STEP)}


def measure(ranks: int, *program: str | Path) -> tuple[float, float]:
    """Return the samples per second, and the megabytes of tables on a rank."""
    output = subprocess.check_output(
        [LAUNCHER, "-n", str(ranks), sys.executable, *program, "--steps=200", *sys.argv[1:]],
        env=os.environ | {"UCX_TLS": "self,sm", "OPREG_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        text=True,
    )
    rate, megabytes = re.search(r"(\d+) samples/s.*; ([\d.]+) MB", output).groups()
    return float(rate), float(megabytes)


def main() -> None:
    turns = [{name: measure(*job) for name, job in JOBS.items()} for _ in range(7)]
    rates = {name: statistics.median(turn[name][0] for turn in turns) for name in JOBS}
    for name, rate in rates.items():
        ratio, megabytes = rate / rates["one rank"], turns[0][name][1]
        print(f"{name}: {rate:.0f} samples/s, {ratio:.2f}x, {megabytes} MB of tables on each")


if __name__ == "__main__":
    main()

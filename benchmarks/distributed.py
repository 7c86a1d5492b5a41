"""examples/dlrm.py on two ranks against one, each of one thread.

python -m benchmarks.distributed [OPTIONS OF THE EXAMPLE]
"""

import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples/dlrm.py"
LAUNCHER = Path(sys.executable).with_name("mpiexec.gforker")


def measure(ranks: int) -> tuple[float, float]:
    """Return the samples per second, and the megabytes of tables on a rank."""
    output = subprocess.check_output(
        [LAUNCHER, "-n", str(ranks), sys.executable, EXAMPLE, "--steps=300", *sys.argv[1:]],
        env=os.environ | {"UCX_TLS": "self,sm", "OPREG_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        text=True,
    )
    rate, megabytes = re.search(r"(\d+) samples/s.*; ([\d.]+) MB", output).groups()
    return float(rate), float(megabytes)


def main() -> None:
    turns = [(measure(1), measure(2)) for _ in range(3)]
    rates = [statistics.median(turn[i][0] for turn in turns) for i in range(2)]
    for i, rate in enumerate(rates):
        print(f"{i + 1} ranks: {rate:.0f} samples/s, {turns[0][i][1]} MB of tables on each")
    print(f"{rates[1] / rates[0]:.2f}x")


if __name__ == "__main__":
    main()

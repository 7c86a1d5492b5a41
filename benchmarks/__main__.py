"""Time opreg beside whichever peers are installed, turn by turn, and print the ratios.

A ratio is the fastest peer's time over opreg's, so above 1 opreg is ahead.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import FAMILIES, WORKLOADS, load_workloads, median_seconds
from benchmarks.headline import HEADLINE, Result, publish

THREAD_VARIABLES = ("OPREG_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")


def serve(library: str, duration: float) -> None:
    """Answer each workload's name on standard input with a time, or with 0 if it cannot run."""
    reply = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    ready = step = None
    for name in map(str.strip, sys.stdin):
        if name != ready:
            step = None  # Frees the last workload's memory first.
            try:
                ready, step = name, WORKLOADS[name][library]()
                step()
            except ImportError:
                step = None
        print(median_seconds(step, duration) if step else 0, file=reply)


class Worker:
    def __init__(self, library: str, options: argparse.Namespace) -> None:
        python = dict(each.split("=", 1) for each in options.python).get(library, sys.executable)
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks", f"--worker={library}", f"--seconds={options.seconds}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parent.parent,
            env={**os.environ, **dict.fromkeys(THREAD_VARIABLES, str(options.threads))},
        )

    def time(self, name: str) -> float:
        time.sleep(0.05)  # The last library's threads stop spinning.
        print(name, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


def compare(name: str, workers: dict[str, Worker], rounds: int) -> Result | None:
    libraries = [library for library in WORKLOADS[name] if library in workers]
    turns = [[workers[library].time(name) for library in libraries] for _ in range(rounds)]
    medians = {lib: statistics.median(turn[i] for turn in turns) for i, lib in enumerate(libraries)}
    peers = [lib for lib, seconds in medians.items() if seconds and lib != "opreg"]
    peer = min(peers, key=medians.__getitem__) if peers and medians.get("opreg") else None
    result = Result(name, medians["opreg"], peer, medians[peer]) if peer else None
    cells = ", ".join(
        f"{lib} {seconds * 1e3:.3g} ms" for lib, seconds in medians.items() if seconds
    )
    print(f"{name}: {f'{result.ratio:.2f}x' if result else 'no peer'}  ({cells})", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads or families; all by default")
    parser.add_argument("--list", action="store_true", help="list the workloads")
    parser.add_argument(
        "--publish", action="store_true", help="remake the manual's table and chart"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.15, help="per library and round")
    parser.add_argument("--alone", action="store_true", help="time opreg only")
    parser.add_argument(
        "--python",
        action="append",
        default=[],
        metavar="PEER=PATH",
        help="the Python that has a peer",
    )
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    load_workloads()
    if options.worker:
        return serve(options.worker, options.seconds)
    names = [n for n in WORKLOADS if not options.names or {n, FAMILIES[n]} & set(options.names)]
    names = list(HEADLINE) if options.publish else names
    if options.list or not names:
        return print(*(f"{FAMILIES[name]}: {name}" for name in WORKLOADS), sep="\n")
    libraries = {"opreg"} if options.alone else {lib for name in names for lib in WORKLOADS[name]}
    workers = {library: Worker(library, options) for library in libraries}
    results = list(filter(None, [compare(name, workers, options.rounds) for name in names]))
    for worker in workers.values():
        worker.close()
    if options.publish:
        publish(results)
    if ratios := [result.ratio for result in results]:
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")


if __name__ == "__main__":
    main()

"""Growing tables at scale: the index, checkpoints, and a table that is larger than memory.

    python -m benchmarks.tables index [--ids 100000000]
    python -m benchmarks.tables checkpoints
    python -m benchmarks.tables mapped --folder /on/a/disk [--rows 4000000]

Run the last under a limit, such as `systemd-run --scope -p MemoryMax=1G`, to train beyond memory.
"""

import argparse
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import opreg
from opreg import core

CHUNK = 100_000
PATTERNS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "hashes": lambda k: k * -7046029254386353131,
    "consecutive": lambda k: k,
    "a stride of 2**32": lambda k: k << 32,
    "clusters": lambda k: (k >> 8 << 40) + (k & 255),
}


def mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def index(options: argparse.Namespace) -> None:
    opreg.set_num_threads(1)
    kinds = {
        "GrowingIndexCreate": core.CreateOperator("GrowingIndexGet", ["i", "ids"], ["rows", "new"]),
        "LongIndexCreate": core.CreateOperator("IndexGet", ["i", "ids"], "rows"),
    }
    for create, get in kinds.items():
        for name, pattern in PATTERNS.items():
            ws, rng = opreg.Workspace({"ids": np.arange(CHUNK)}), np.random.default_rng(0)
            ws.run(core.CreateOperator(create, [], "i"))
            net, before = ws.create_net(get), mebibytes("VmRSS")

            def per_id(numbers: np.ndarray, ws=ws, net=net, pattern=pattern) -> float:
                ws["ids"] = pattern(numbers)
                return seconds(net.run) / len(numbers) * 1e9

            new = [per_id(np.arange(k, k + CHUNK)) for k in range(0, options.ids, CHUNK)]
            size = (mebibytes("VmRSS") - before) * 2**20 / options.ids
            known = [per_id(rng.integers(options.ids, size=CHUNK)) for _ in range(30)]
            print(
                f"{get.type:16}{name:19}{statistics.mean(new):4.0f} ns a new id, "
                f"{statistics.median(known):3.0f} ns a known one, {size:3.0f} bytes an id"
            )
            del ws, net, per_id


def checkpoints(options: argparse.Namespace) -> None:
    import torch

    import opreg.torch

    table = opreg.torch.Embedding(options.rows, 64)
    optimizer = opreg.torch.Adam(table.parameters())
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        saves, before = opreg.torch.Checkpoints(folder, table, optimizer), 0
        for step, name in enumerate(["the first save", "1% of the rows", "1% of the rows"]):
            table(torch.randperm(options.rows)[: options.rows // 100]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            took = seconds(lambda step=step: saves.save(step))
            size = sum(path.stat().st_size for path in Path(folder).iterdir())
            print(f"{name:16}{took:6.2f} s {(size - before) / 2**20:8.1f} MiB")
            before = size
        print(f"{'loading':16}{seconds(saves.load):6.2f} s")
        with open(Path(folder) / "whole.pt", "wb") as file:
            took = seconds(lambda: torch.save([table.state_dict(), optimizer.state_dict()], file))
        print(f"{'torch.save':16}{took:6.2f} s, without waiting for the disk")


def mapped(options: argparse.Namespace) -> None:
    import torch

    import opreg.torch

    table = opreg.torch.EmbeddingBag(options.rows, 64, mode="sum", folder=options.folder)
    optimizer = opreg.torch.Adam(table.parameters())
    print(f"The table and its state are {3 * table.weight.nbytes / 2**20:.0f} MiB.")

    def step() -> None:
        # The k-th commonest id comes with a probability proportional to 1 / k.
        ranks = (options.rows ** torch.rand(1024, 8, dtype=torch.float64)).long()
        table(ranks * 2_654_435_761 % options.rows).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for done in range(0, options.steps, 50):
        took = statistics.median(seconds(step) for _ in range(50))
        print(
            f"step {done + 50:4}: {took * 1e3:7.1f} ms for 8,192 ids, with "
            f"{mebibytes('RssAnon'):.0f} MiB of RAM and {mebibytes('RssFile'):.0f} of mapped pages"
        )


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (index, checkpoints, mapped)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--ids", type=int, default=2_000_000)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--folder", help="without one, `mapped` keeps the table in RAM")
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)

"""What scripts reach through `core.C` and `workspace.C`."""

import numpy as np

from opreg.compat.handles import BlobHandle as Blob
from opreg.compat.handles import BlobHandle as TensorCPU
from opreg.compat.handles import WorkspaceHandle as Workspace
from opreg.graph import devices
from opreg.graph.schema import operator_names as registered_operators
from opreg.io.db.databases import DB, Cursor, Mode, Transaction, create_db, registered_dbs
from opreg.runtime.current import created_net
from opreg.runtime.workspace import CreatedNet as Net

__all__ = [
    "DB",
    "Blob",
    "Cursor",
    "Mode",
    "Net",
    "TensorCPU",
    "Transaction",
    "Workspace",
    "benchmark_net",
    "create_db",
    "num_cuda_devices",
    "registered_dbs",
    "registered_operators",
]

has_gpu_support = has_cuda_support = devices.library_path() is not None
has_hip_support = has_fbgemm = use_mkldnn = is_asan = False


def num_cuda_devices() -> int:
    """Return how many GPUs opreg can use."""
    return devices.cuda().device_count


def benchmark_net(name: str, warmup_runs: int, main_runs: int, run_individual: bool) -> list[float]:
    """Print and return a created net's mean milliseconds, and on request each operator's."""
    net = created_net(name)
    net.run(warmup_runs)
    each = np.mean([net.profile() for _ in range(max(main_runs, 1))], axis=0) * 1e3
    print(f"Net '{name}' takes {each.sum():.4f} ms a run")
    if not run_individual:
        return [float(each.sum())]
    for position, (op_type, milliseconds) in enumerate(zip(net.operator_types, each, strict=True)):
        print(f"{milliseconds:12.4f} ms  {position} {op_type}")
    return [float(each.sum()), *each.tolist()]

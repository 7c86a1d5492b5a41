"""What scripts reach through `core.C` and `workspace.C`."""

from opreg.graph.schema import operator_names as registered_operators
from opreg.io.databases import DB, Cursor, Mode, Transaction, create_db, registered_dbs
from opreg.runtime.handles import BlobHandle as Blob
from opreg.runtime.handles import BlobHandle as TensorCPU
from opreg.runtime.handles import WorkspaceHandle as Workspace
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
    "create_db",
    "registered_dbs",
    "registered_operators",
]

has_gpu_support = has_cuda_support = has_hip_support = has_fbgemm = use_mkldnn = is_asan = False

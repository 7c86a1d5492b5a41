"""Caffe2's `muji`: sums of one blob from each GPU."""

from collections.abc import Sequence

from opreg.errors import Error
from opreg.graph.blobs import Blob, BlobReference, scoped_names
from opreg.graph.net import Net
from opreg.graph.operators import DeviceOption
from opreg.proto import caffe2_pb2

__all__ = [
    "Allreduce",
    "Allreduce2",
    "Allreduce4",
    "Allreduce4Group2",
    "Allreduce8",
    "AllreduceFallback",
    "OnCPU",
    "OnGPU",
]


def OnGPU(gpu_id: int) -> caffe2_pb2.DeviceOption:
    return DeviceOption(caffe2_pb2.PROTO_CUDA, gpu_id)


def OnCPU() -> caffe2_pb2.DeviceOption:
    return DeviceOption(caffe2_pb2.PROTO_CPU)


def Allreduce(
    net: Net,
    blobs: Sequence[Blob],
    reduced_affix: str = "_reduced",
    gpu_indices: Sequence[int] | None = None,
) -> list[BlobReference]:
    """Give each GPU the sum of the blobs, under its own blob's name and the affix."""
    gpus = range(len(blobs)) if gpu_indices is None else gpu_indices
    if not blobs or len(gpus) != len(blobs):
        raise Error(f"expected a blob for each GPU, got {len(blobs)} for {len(gpus)}")
    parts = [BlobReference(name, net) for name in scoped_names(blobs)]
    sums = [part + reduced_affix for part in parts]
    net.Sum(parts, sums[0], device_option=OnGPU(gpus[0]))
    for copy, gpu in zip(sums[1:], gpus[1:], strict=True):
        net.Copy(sums[0], copy, device_option=OnGPU(gpu))
    return sums


# Caffe2 had one for each way in which GPUs are wired together.
Allreduce2 = Allreduce4 = Allreduce4Group2 = Allreduce8 = AllreduceFallback = Allreduce

"""Caffe2's `hypothesis_test_util`, which tests import as `hu`."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st

from opreg.compat.testing.device_checker import DeviceChecker, named_inputs, on_device
from opreg.compat.testing.gradient_checker import GradientChecker
from opreg.compat.testing.strategies import (
    Strategy,
    arrays,
    dims,
    elements_of_type,
    floats,
    lengths,
    lengths_tensor,
    segment_ids,
    segmented_tensor,
    sparse_lengths_tensor,
    sparse_segmented_tensor,
    tensor,
    tensor1d,
    tensors,
    tensors1d,
)
from opreg.compat.testing.test_util import TestCase
from opreg.graph.autodiff.backward import differentiate
from opreg.graph.blobs import Blob, GradientSlice, blob_name
from opreg.graph.net import Net
from opreg.graph.operators import DeviceOption
from opreg.proto import caffe2_pb2
from opreg.proto.caffe2_pb2 import OperatorDef
from opreg.runtime import current
from opreg.runtime.workspace import Workspace
from opreg.testing.backends import has_cuda
from opreg.testing.checks import check_inference
from opreg.testing.tolerances import CheckFailure, assert_allclose

__all__ = [
    "HypothesisTestCase",
    "arrays",
    "cpu_do",
    "cuda_do",
    "device_checker_device_options",
    "device_options",
    "dims",
    "elements_of_type",
    "expanded_device_options",
    "floats",
    "gcs",
    "gcs_cpu_only",
    "gcs_cuda_only",
    "gcs_gpu_only",
    "gcs_no_hip",
    "gpu_do",
    "gradient_checker_device_option",
    "hip_do",
    "is_sandcastle",
    "is_travis",
    "lengths",
    "lengths_tensor",
    "runOpOnInput",
    "segment_ids",
    "segmented_tensor",
    "settings",
    "sparse_lengths_tensor",
    "sparse_segmented_tensor",
    "temp_workspace",
    "tensor",
    "tensor1d",
    "tensors",
    "tensors1d",
    "to_float32",
]

# As in Caffe2, importing this sets the default. A busy machine must not fail an operator's test.
hypothesis.settings.register_profile("caffe2", hypothesis.settings(deadline=None))
hypothesis.settings.load_profile("caffe2")

Device = caffe2_pb2.DeviceOption

cpu_do = Device()
cuda_do = gpu_do = DeviceOption(caffe2_pb2.PROTO_CUDA)
hip_do = DeviceOption(caffe2_pb2.PROTO_HIP)
device_options = [cpu_do, gpu_do] if has_cuda() else [cpu_do]
expanded_device_options = device_options


def device_checker_device_options() -> Strategy:
    return st.just(device_options)


def gradient_checker_device_option() -> Strategy:
    return st.sampled_from(device_options)


gcs = gcs_no_hip = {"gc": gradient_checker_device_option(), "dc": device_checker_device_options()}
gcs_cpu_only = {"gc": st.just(cpu_do), "dc": st.just([cpu_do])}
gcs_gpu_only = gcs_cuda_only = {"gc": st.just(gpu_do), "dc": st.just([gpu_do])}


def is_sandcastle() -> bool:
    return False


is_travis = is_sandcastle


def to_float32(x: float) -> float:
    return float(np.float32(x))


def settings(*args: Any, **kwargs: Any) -> hypothesis.settings:
    """`hypothesis.settings`, less the options that hypothesis has since dropped."""
    dropped = ("min_satisfying_examples", "timeout")
    return hypothesis.settings(*args, **{k: v for k, v in kwargs.items() if k not in dropped})


@contextmanager
def temp_workspace(name: str | bytes = "temp_ws") -> Iterator[None]:
    """Switch to an empty workspace for the block."""
    with current.using(blob_name(name)):
        current.reset()
        try:
            yield
        finally:
            current.reset()


def runOpOnInput(
    device_option: Device, op: OperatorDef, inputs: Sequence[Any], input_device_options: Any = None
) -> list[Any]:
    workspace = Workspace(named_inputs(op, inputs))
    workspace.run(on_device(op, device_option))
    return [workspace[name] for name in op.output]


class HypothesisTestCase(TestCase):
    """Checks of one OperatorDef on the inputs that hypothesis drew."""

    def assertReferenceChecks(
        self,
        device_option: Device,
        op: OperatorDef,
        inputs: Sequence[Any],
        reference: Callable[..., Any],
        input_device_options: Any = None,
        threshold: float = 1e-4,
        output_to_grad: Blob | None = None,
        grad_reference: Callable[..., Any] | None = None,
        atol: float | None = None,
        outputs_to_check: Sequence[int] | None = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> list[Any]:
        """Compare with `reference(*inputs)`, and return the outputs that were compared.

        Inputs beyond the operator's own go to the reference only. The reference may fetch blobs.
        `grad_reference(output_gradient, outputs, inputs)` gives the inputs' gradients, a sparse
        one as `(values, indices)`; the output serves as its own gradient.
        """
        op, feeds = on_device(op, device_option), named_inputs(op, inputs)
        with temp_workspace():
            workspace = current.current_workspace()
            workspace.update(feeds)
            workspace.run(op)
            actual = [workspace.get(name) for name in op.output]
            expected = reference(*inputs)
        if not isinstance(expected, (tuple, list)):
            raise TypeError(
                "the reference must return a tuple or a list, one entry for each output"
            )
        if not outputs_to_check and len(expected) != len(op.output):
            raise CheckFailure(
                f"the reference gives {len(expected)} outputs and the operator {len(op.output)}; "
                "pass outputs_to_check to compare only some"
            )
        checked = list(outputs_to_check or range(len(op.output)))[: len(expected)]
        for j, wanted in zip(checked, expected, strict=False):
            assert_allclose(
                actual[j],
                wanted,
                threshold if atol is None else atol,
                threshold,
                what=f"output {op.output[j]}",
            )
        check_inference(
            op, [feeds.get(name) for name in op.input], actual, ensure_outputs_are_inferred
        )
        if grad_reference is not None:
            if output_to_grad is None:
                raise TypeError("grad_reference needs output_to_grad")
            seed = actual[op.output[:].index(blob_name(output_to_grad))]
            wanted = grad_reference(seed, expected, inputs)
            _check_gradient_reference(op, feeds, blob_name(output_to_grad), wanted, threshold)
        return [actual[j] for j in checked]

    def assertGradientChecks(
        self,
        device_option: Device,
        op: OperatorDef,
        inputs: Sequence[Any],
        outputs_to_check: int,
        outputs_with_grads: Sequence[int],
        grad_ops: Sequence[OperatorDef] | None = None,
        threshold: float = 0.005,
        stepsize: float = 0.05,
        input_device_options: Any = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> None:
        """Check one gradient numerically. Despite its name, `outputs_to_check` is an input."""
        checker = GradientChecker(stepsize, threshold, device_option)
        _, gradient, estimate = checker.CheckSimple(
            op, inputs, outputs_to_check, outputs_with_grads, grad_ops
        )
        assert_allclose(
            gradient,
            estimate,
            threshold,
            threshold,
            what=f"the gradient of {op.input[outputs_to_check]}",
        )
        if ensure_outputs_are_inferred:
            feeds = named_inputs(op, inputs)
            check_inference(
                op, [feeds.get(x) for x in op.input], runOpOnInput(device_option, op, inputs), True
            )

    def assertDeviceChecks(
        self,
        device_options: Sequence[Device],
        op: OperatorDef,
        inputs: Sequence[Any],
        outputs_to_check: Sequence[int],
        input_device_options: Any = None,
        threshold: float = 0.01,
    ) -> None:
        outputs = [op.output[j] for j in outputs_to_check]
        DeviceChecker(threshold, device_options).assert_agree(
            [op], named_inputs(op, inputs), outputs
        )

    def assertValidationChecks(
        self,
        device_option: Device,
        op: OperatorDef,
        inputs: Sequence[Any],
        validator: Callable[..., Any],
        input_device_options: Any = None,
        as_kwargs: bool = True,
        init_net: Net | None = None,
    ) -> None:
        """Call `validator` with every blob by name, or with `inputs=` and `outputs=`."""
        with temp_workspace():
            workspace = current.current_workspace()
            feeds = dict(zip(op.input, inputs, strict=False))
            workspace.update(feeds)
            workspace.run([] if init_net is None else init_net)
            workspace.run(on_device(op, device_option))
            outputs = {name: workspace[name] for name in op.output}
            if as_kwargs:
                validator(**(feeds | outputs))
            else:
                validator(inputs=inputs, outputs=list(outputs.values()))

    def assertRunOpRaises(
        self,
        device_option: Device,
        op: OperatorDef,
        inputs: Sequence[Any],
        input_device_options: Any = None,
        exception: Any = (Exception,),
        regexp: str | re.Pattern[str] | None = None,
    ) -> None:
        workspace = Workspace(dict(zip(op.input, inputs, strict=False)))
        with self.assertRaisesRegex(exception, regexp or ""):
            workspace.run(on_device(op, device_option))


def _check_gradient_reference(
    op: OperatorDef, feeds: dict[str, Any], output: str, expected: Sequence[Any], threshold: float
) -> None:
    backward = differentiate([op], {output: output})
    workspace = Workspace(feeds)
    workspace.run([*backward.forward, *backward.ops])
    for name, wanted in zip(op.input, expected, strict=False):
        gradient = backward.gradients.get(name)
        if wanted is None:
            continue
        if gradient is None:
            raise CheckFailure(f"{name} has no gradient, but the reference gives one")
        pairs: list[tuple[Any, Any]] = [(gradient, wanted)]
        if isinstance(gradient, GradientSlice):
            pairs = [(gradient.values, wanted[0]), (gradient.indices, wanted[1])]
        for blob, values in pairs:
            assert_allclose(
                workspace[blob], values, threshold, threshold, what=f"the gradient of {name}"
            )

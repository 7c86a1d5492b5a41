"""Caffe2's gradient checkers. The loss is half the sum of the squares of the outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opreg.compat.testing.device_checker import named_inputs, on_device
from opreg.graph.autodiff.registry import GradientRegistry
from opreg.graph.blobs import Blob, blob_name
from opreg.graph.dataflow import blobs_needed
from opreg.graph.net import Net
from opreg.graph.tensors import Array, as_tensor_array
from opreg.proto.caffe2_pb2 import DeviceOption, OperatorDef
from opreg.runtime.current import current_workspace
from opreg.testing.gradients import Function, Pullback, check_pullback, finite_differences
from opreg.testing.tolerances import FiniteDifference, Tolerance, assert_allclose

__all__ = ["GradientChecker", "NetGradientChecker", "getGradientForOp"]


def getGradientForOp(op: OperatorDef) -> tuple[list[OperatorDef], list[Any]]:
    return GradientRegistry.GetGradientForOp(op, [f"{name}_grad" for name in op.output])


class GradientChecker:
    def __init__(
        self,
        stepsize: float,
        threshold: float,
        device_option: DeviceOption | None = None,
        workspace_name: str = "gradient_check",
        input_device_options: Any = None,
    ) -> None:
        self._method = FiniteDifference(stepsize, Tolerance(threshold, threshold))
        self._device = device_option

    def CheckSimple(
        self,
        op: OperatorDef,
        inputs: Sequence[Any],
        input_to_check: int,
        outputs_with_grads: Sequence[int],
        grad_ops: Sequence[OperatorDef] | None = None,
        input_device_options: Any = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> tuple[bool, Array, Array]:
        """Return whether the gradient is right, the gradient, and its numerical estimate.

        `grad_ops`, if given, read `Y_grad` and write `X_grad`.
        At a kink, any value around the one-sided slopes passes.
        """
        outputs, name = [op.output[j] for j in outputs_with_grads], op.input[input_to_check]
        forward = Function([on_device(op, self._device)], named_inputs(op, inputs), outputs)
        results = forward.run()
        seeds = {y: results[y] for y in outputs}
        if grad_ops is None:
            gradient = Pullback(forward, seeds, [name]).gradients()[name]
        else:
            results.update({f"{y}_grad": seed for y, seed in seeds.items()})
            results.run(grad_ops)
            gradient = results[f"{name}_grad"]
        estimate = finite_differences(forward, seeds, name, self._method, gradient, squared=True)
        threshold = self._method.tolerance.relative
        return (
            np.allclose(gradient, estimate, threshold, threshold, equal_nan=True),
            gradient,
            estimate,
        )


class NetGradientChecker:
    @staticmethod
    def Check(
        net: Net,
        outputs_with_grad: Sequence[Blob],
        input_values: Mapping[Any, Any],
        input_to_check: Blob,
        step_size: float = 0.0001,
        threshold: float = 0.05,
        print_net: bool = True,
    ) -> None:
        """Assert that the gradient of the sum of the outputs is right."""
        pullback = _summed(net, outputs_with_grad, input_values, [input_to_check])
        check_pullback(
            pullback, method=FiniteDifference(step_size, Tolerance(threshold, threshold))
        )

    @staticmethod
    def CompareNets(
        nets: Sequence[Net],
        outputs: Sequence[Sequence[Blob]],
        outputs_with_grad_ids: Sequence[int],
        inputs_with_grads: Sequence[Blob],
        input_values: Mapping[Any, Any] | None = None,
        threshold: float = 1e-7,
        print_net_images: bool = False,
    ) -> None:
        """Assert that the nets give the same outputs and the same gradients."""
        results = []
        for net, names in zip(nets, outputs, strict=True):
            pullback = _summed(
                net,
                [names[j] for j in outputs_with_grad_ids],
                input_values or {},
                inputs_with_grads,
            )
            values = pullback.forward.run()
            results.append(
                {f"output {j}": values[y] for j, y in enumerate(names)} | pullback.gradients()
            )
        for i, other in enumerate(results[1:], 1):
            for what, expected in results[0].items():
                assert_allclose(
                    other[what], expected, threshold, threshold, what=f"{what} of net {i}"
                )


def _summed(
    net: Net, outputs: Sequence[Blob], inputs: Mapping[Any, Any], wrt: Sequence[Blob]
) -> Pullback:
    """What `inputs` lacks, such as the parameters, comes from the current workspace."""
    ops, stored = net.Proto().op[:], current_workspace()
    feeds = {name: stored[name] for name in blobs_needed(ops) if name in stored}
    feeds |= {blob_name(blob): as_tensor_array(value) for blob, value in inputs.items()}
    forward = Function(ops, feeds, [blob_name(y) for y in outputs])
    results = forward.run()
    return Pullback(
        forward, {y: np.ones_like(results[y]) for y in forward.outputs}, [blob_name(x) for x in wrt]
    )

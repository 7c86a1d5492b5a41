"""Functions that add an optimizer's updates for all the parameters of a model."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from opreg.errors import Error
from opreg.graph.blobs import BlobReference, Blobs
from opreg.graph.schema import schema_of
from opreg.graph.scope import CurrentDeviceScope, DeviceScope, EmptyDeviceScope
from opreg.optim.rules import rule_of
from opreg.runtime.current import current_workspace
from opreg.train.model_helper import ModelHelper
from opreg.train.optimizers import classes
from opreg.train.optimizers.base import Optimizer
from opreg.train.optimizers.clipping import global_norm
from opreg.train.optimizers.updates import RuleOptimizer, Update
from opreg.train.parameters import ParameterInfo

LR_INJECTION = "lr_injection"

T = TypeVar("T", bound=Optimizer)


def get_lr_injection() -> Any:
    """Return the factor that `set_lr_injection` last gave."""
    return current_workspace()[LR_INJECTION]


def set_lr_injection(lr_injection_value: float) -> None:
    """Multiply the rate of optimizers that were built with `allow_lr_injection` from now on."""
    current_workspace()[LR_INJECTION] = np.array([lr_injection_value], np.float32)


def _rate_multiplier(
    model: ModelHelper, infos: list[ParameterInfo], max_norm: float | None, injection: bool
) -> BlobReference | None:
    net, init = model.net, model.param_init_net
    multiplier = None
    if max_norm is not None and infos:
        value = float(max_norm)
        limit = init.ConstantFill([], init.NextBlob("max_gradient_norm"), shape=[], value=value)
        # Scripts fetch these two by Caffe2's names, to log them.
        grads = [info.grad for info in infos if info.grad]
        norm = global_norm(net, grads, "norm_clipped_grad_update/global_norm")
        ratio = net.Max([norm, limit], net.NextBlob("norm_clipped_grad_update/norm_ratio"))
        multiplier = net.Div([limit, ratio], ratio)
    if injection:
        injected = BlobReference(LR_INJECTION)
        if not init.BlobIsDefined(injected):
            init.ConstantFill([], injected, shape=[1], value=1.0)
        if multiplier is None:
            return injected
        multiplier = net.Mul([injected, multiplier], net.NextBlob("lr_multiplier"), broadcast=1)
    return multiplier


def build(
    model: ModelHelper,
    optimizer: T,
    parameters: Blobs = None,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
) -> T:
    """Add the updates of `parameters`, by default all, and return the optimizer.

    A parameter whose ParameterInfo has an `optimizer` uses that one. `max_gradient_norm` is
    Caffe2's: while the gradients' joint norm is larger, it lowers the learning rate in proportion.
    `allow_lr_injection` lets `set_lr_injection` change the rate between steps.
    """
    if max_gradient_norm is not None and not max_gradient_norm > 0:
        raise Error(f"max_gradient_norm must be positive, got {max_gradient_norm}")
    model.Validate()
    infos = model.GetOptimizationParamInfo(parameters)
    scale = getattr(optimizer, "loss_scale", 1) if model.loss_scale == 1 else model.loss_scale
    max_norm = max_gradient_norm and max_gradient_norm * scale
    multiplier = _rate_multiplier(model, infos, max_norm, allow_lr_injection)
    devices = {
        blob: op.device_option
        for op in model.InitProto().op
        if op.device_option.device_type
        for blob in op.output
    }
    for info in infos:
        chosen = info.optimizer or optimizer
        if isinstance(chosen, Optimizer):
            chosen._take_multiplier_of_build(multiplier)
        device = devices.get(info.name, CurrentDeviceScope())
        with EmptyDeviceScope() if device is None else DeviceScope(device):
            chosen(model.net, model.param_init_net, info)
    return optimizer


def _documentation(kind: type, rule: str) -> str:
    own, fields = inspect.getdoc(kind), getattr(kind, "_fields", None) or kind.__annotations__
    keywords = ", ".join(f"`{name}={getattr(kind, name)!r}`" for name in list(fields)[1:])
    return "\n\n".join(
        [
            f"{own}",
            schema_of(rule).doc.partition("\n\n")[2],
            f"It calls `build` with a new `{kind.__name__}`, and returns that. The class takes "
            f"{keywords}, and the keywords of `RuleOptimizer`.",
        ]
    )


def _builder(
    kind: type[T], name: str, rule: str, parameters_first: bool = False
) -> Callable[..., T]:
    """Return `build` for one class. The place of `parameters` varies as it does in Caffe2."""
    make: Callable[..., T] = kind

    def with_parameters_last(
        model: ModelHelper,
        base_learning_rate: float,
        max_gradient_norm: float | None = None,
        allow_lr_injection: bool = False,
        parameters: Blobs = None,
        **kwargs: Any,
    ) -> T:
        optimizer = make(base_learning_rate, **kwargs)
        return build(model, optimizer, parameters, max_gradient_norm, allow_lr_injection)

    def with_parameters_first(
        model: ModelHelper,
        base_learning_rate: float,
        parameters: Blobs = None,
        max_gradient_norm: float | None = None,
        allow_lr_injection: bool = False,
        **kwargs: Any,
    ) -> T:
        return with_parameters_last(
            model, base_learning_rate, max_gradient_norm, allow_lr_injection, parameters, **kwargs
        )

    builder: Callable[..., T] = with_parameters_last
    if parameters_first:
        builder = with_parameters_first
    builder.__name__ = builder.__qualname__ = name
    builder.__doc__ = _documentation(kind, rule)
    return builder


build_adadelta = _builder(
    classes.AdadeltaOptimizer, "build_adadelta", "Adadelta", parameters_first=True
)
build_adagrad = _builder(
    classes.AdagradOptimizer, "build_adagrad", "Adagrad", parameters_first=True
)
build_adam = _builder(classes.AdamOptimizer, "build_adam", "Adam")
build_adamw = _builder(classes.AdamWOptimizer, "build_adamw", "AdamW")
build_decay_adagrad = _builder(classes.DecayAdagradOptimizer, "build_decay_adagrad", "DecayAdagrad")
build_lars = _builder(classes.LarsOptimizer, "build_lars", "LarsUpdate")
build_rms_prop = _builder(classes.RmsPropOptimizer, "build_rms_prop", "RmsPropUpdate")
build_sgd = _builder(classes.SgdOptimizer, "build_sgd", "MomentumSGDUpdate")
build_storm = _builder(classes.StormOptimizer, "build_storm", "Storm", parameters_first=True)
build_wngrad = _builder(classes.WngradOptimizer, "build_wngrad", "Wngrad", parameters_first=True)


def builder_for(rule: str) -> Callable[..., Optimizer]:
    """Return a function like `build_adam` for a rule that a plug-in declares, such as "Lion".

    It takes the rule's own arguments by keyword, with their declared defaults.
    """
    declared = rule_of(rule)

    class Declared(RuleOptimizer):
        alpha: float = 0.0
        policy: str = "fixed"
        weight_decay: float = declared.weight_decay

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._args = {name: kwargs.pop(name) for name in declared.defaults if name in kwargs}
            super().__init__(*args, **kwargs)

        def _update(self, info: ParameterInfo, sparse: bool) -> Update:
            return Update(rule, {"weight_decay": float(self.weight_decay), **self._args})

    Declared.__doc__ = declared.doc.partition("\n\n")[0]
    Declared.__name__ = Declared.__qualname__ = f"{rule}Optimizer"
    return _builder(Declared, f"build_{rule.lower()}", rule)


def build_ftrl(
    model: ModelHelper, engine: str = "", parameters: Blobs = None, **kwargs: Any
) -> classes.FtrlOptimizer:
    return build(model, classes.FtrlOptimizer(engine=engine, **kwargs), parameters)


def build_gftrl(
    model: ModelHelper, engine: str = "", parameters: Blobs = None, **kwargs: Any
) -> classes.GFtrlOptimizer:
    """`build_ftrl` with the penalty on the norm of each column, for dense gradients."""
    return build(model, classes.GFtrlOptimizer(engine=engine, **kwargs), parameters)


build_ftrl.__doc__ = _documentation(classes.FtrlOptimizer, "Ftrl")
# Every optimizer updates a parameter's float32 master copy if it has one.
build_multi_precision_sgd = build_sgd


def build_fp16_sgd(
    model: ModelHelper, base_learning_rate: float, weight_decay: float = 1e-4, **kwargs: Any
) -> classes.SgdOptimizer:
    """`build_sgd` with a weight decay by default."""
    return build_sgd(model, base_learning_rate, weight_decay=weight_decay, **kwargs)

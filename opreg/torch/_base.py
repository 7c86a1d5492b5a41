"""What the optimizer classes share: their options, their state, and the step."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter, Signature
from typing import Any, ClassVar, NamedTuple

import torch

from opreg import _native
from opreg.errors import Error
from opreg.optim import policy
from opreg.optim.rules import Rule, rule_of
from opreg.torch import _cuda, _memory
from opreg.torch._gradients import PendingGradient
from opreg.torch._host import dtype_name, host, on_huge_pages
from opreg.torch._slots import slots_of

Group = dict[str, Any]

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SHARED_OPTIONS = {
    "maximize": False,
    "loss_scale": 1.0,
    "stochastic_rounding": True,
    "seed": policy.SEED,
    "state_dtype": torch.float32,
    "coalesce": True,
}
_IGNORED = {"foreach", "fused", "capturable"}  # They choose among PyTorch's implementations.
_MUST_BE_OFF = ("amsgrad", "centered", "differentiable")


class Update(NamedTuple):
    """One step of one parameter, in the terms of a rule."""

    rule: str
    lr: float  # Positive.
    args: Mapping[str, Any]
    # The key in `optimizer.state[param]` of each of the rule's states. None is a state not kept.
    keys: tuple[str | None, ...] = ()
    start: float = 0  # Of the last state.


class _State(NamedTuple):
    key: str | None
    kind: str
    dtype: Any
    start: float

    def shape_beside(self, param: Any) -> tuple[int, ...]:
        whole = {"element": param.shape, "pair": (*param.shape, 2), "tensor": (1,)}
        return tuple(whole.get(self.kind, param.shape[:1]))

    def made_from(self, old: Any, param: Any) -> Any:
        """Return the state in its type: `old`, which may have been loaded, or a new one."""
        if old is None:
            return _memory.full_beside(param, self.shape_beside(param), self.dtype, self.start)
        if old.dtype is not self.dtype and (folder := _memory.folder_of(param)):
            return _memory.copied(old, _memory.zeros(old.shape, self.dtype, folder))
        return old.to(param.device, self.dtype)

    def fits(self, value: Any, param: Any) -> bool:
        """Whether a loaded state has the right shape. A growing table may be loaded after it."""
        first = int(self.kind != "tensor" and value.ndim > 0 and slots_of(param) is not None)
        return value.shape[first:] == self.shape_beside(param)[first:]


class _Plan(NamedTuple):
    """What the parameters of a group share in one step, if they have taken equally many."""

    operator: str
    args: Mapping[str, Any]
    settings: _native.RuleSettings
    lr: float
    states: list[_State]


@functools.lru_cache(256)
def _settings(operator: str, **args: float) -> _native.RuleSettings:
    return _native.RuleSettings(operator, args)


class Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    _keywords: ClassVar[Group] = {}  # A class's own options that have no position.

    def __init_subclass__(cls, **positional: Any) -> None:
        """Give the class a constructor that takes `params` and then these, with these defaults."""
        if not positional:
            return
        kind = Parameter.POSITIONAL_OR_KEYWORD
        signature = Signature(
            [Parameter(name, kind) for name in ("self", "params")]
            + [Parameter(name, kind, default=value) for name, value in positional.items()]
            + [Parameter("options", Parameter.VAR_KEYWORD)]
        )

        def __init__(*args: Any, **kwargs: Any) -> None:
            given = {**positional, **signature.bind(*args, **kwargs).arguments}
            self, params, options = given.pop("self"), given.pop("params"), given.pop("options", {})
            defaults = {"weight_decay": 0} | _SHARED_OPTIONS | self._keywords | given
            for name in options.keys() - {*defaults, *_IGNORED, *_MUST_BE_OFF}:
                raise TypeError(f"{type(self).__name__} takes no argument '{name}'")
            if given.get("nesterov") and not given["momentum"]:
                raise ValueError("nesterov needs a momentum and no dampening")
            used = {name: value for name, value in options.items() if name not in _IGNORED}
            torch.optim.Optimizer.__init__(self, params, defaults | used)

        __init__.__signature__ = signature  # type: ignore[attr-defined]
        __init__.__module__, __init__.__qualname__ = cls.__module__, f"{cls.__qualname__}.__init__"
        cls.__init__ = __init__  # type: ignore[method-assign]

    def _update(self, group: Group, step: int, state: Group) -> Update:
        """Describe the step that follows `step` earlier ones. Only the keys of `state` count."""
        raise NotImplementedError

    def _parameters(self) -> Iterable[tuple[Group, Any]]:
        return ((group, param) for group in self.param_groups for param in group["params"])

    # Options

    def add_param_group(self, param_group: Group) -> None:
        self._check(self.defaults | param_group)
        super().add_param_group(param_group)

    def _check(self, group: Group) -> None:
        for name in ("lr", "eps", "weight_decay", "momentum", "initial_accumulator_value"):
            if not group.get(name, 0) >= 0:
                raise ValueError(f"{name} must be at least 0, got {group[name]}")
        if not all(0 <= beta < 1 for beta in group.get("betas", ())):
            raise ValueError(f"betas must be at least 0 and below 1, got {group['betas']}")
        if group.get("nesterov") and group["momentum"] and group.get("dampening"):
            raise ValueError("nesterov needs a momentum and no dampening")
        for name in filter(group.get, _MUST_BE_OFF):
            raise ValueError(f"{type(self).__name__} does not support {name}")
        rule, dtype = rule_of(self._update(group, 0, {}).rule), group["state_dtype"]
        try:
            policy.check_seed(group["seed"])
            if dtype is not None:
                name = dtype_name(dtype) if isinstance(dtype, torch.dtype) else repr(dtype)
                policy.check_state_dtype(rule, name, group["stochastic_rounding"])
        except Error as error:
            raise ValueError(*error.args) from None

    def _plan(self, group: Group, step: int, state: Group, dtype: Any, sparse: bool) -> _Plan:
        if dtype not in _DTYPES:
            raise Error(f"a parameter must be float32, float16 or bfloat16, got {dtype}")
        update = self._update(group, step, state)
        rule = rule_of(update.rule)
        args = {
            "weight_decay": group["weight_decay"],
            "loss_scale": -group["loss_scale"] if group["maximize"] else group["loss_scale"],
            "stochastic_rounding": group["stochastic_rounding"],
            **({"sum_duplicates": group["coalesce"]} if sparse else {}),
            **update.args,
        }
        args = {name: x if isinstance(x, int) else float(x) for name, x in args.items()}
        operator = rule.sparse if sparse else rule.dense
        asked = _state_dtype(group, rule, dtype)
        states = [
            _State(key, kind, getattr(torch, policy.state_dtype(kind, asked)), 0)
            for key, kind in zip(update.keys, rule.states.values(), strict=True)
        ]
        states[-1:] = [last._replace(start=update.start) for last in states[-1:]]
        lr = rule.sign * float(update.lr)
        return _Plan(operator, args, _settings(operator, **args), lr, states)

    # State

    def share_memory(self) -> None:
        """Create all the state now, in shared memory, so that processes can train as Hogwild does.

        Each process counts its own steps.
        """
        for group, param in self._parameters():
            state = self.state[param]
            step = int(state.setdefault("step", int(bool(state))))
            for each in self._plan(group, step, state, param.dtype, False).states:
                if each.key:
                    state[each.key] = value = each.made_from(state.get(each.key), param)
                    if not _memory.folder_of(value):  # A mapped file is shared already.
                        value.share_memory_()

    def _row_states(self, group: Group, param: Any) -> dict[str | None, float]:
        """Return the first value of each state that has a part for each row."""
        states = self._plan(group, 1, self.state[param], param.dtype, False).states
        return {each.key: each.start for each in states if each.kind != "tensor"}

    def load_state_dict(self, state_dict: Group) -> None:
        """As PyTorch's, except that states keep their precision, and their shapes are checked."""
        loaded: list[Group] = []

        def take_state(_: Any, saved: Group) -> Group:
            groups = list(map(self._upgraded, saved["param_groups"]))
            keys = [(group, key) for group in groups for key in group["params"]]
            if [len(g["params"]) for g in groups] == [len(g["params"]) for g in self.param_groups]:
                for (group, key), (_, param) in zip(keys, self._parameters(), strict=True):
                    loaded.append(self._loaded(saved["state"].get(key, {}), group, param, key))
            # PyTorch would cast every state to its parameter's type.
            ours = {key for _, key in keys}
            others = {key: value for key, value in saved["state"].items() if key not in ours}
            return saved | {"param_groups": groups, "state": others}

        def put_state(_: Any) -> None:
            pairs = zip(self._parameters(), loaded, strict=True)
            self.state.update({param: state for (_, param), state in pairs if state})

        # The user's hooks run before the first of these, and after the second.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _upgraded(self, saved: Group) -> Group:
        """Return a saved group with all the options. PyTorch's and version 1's have no seed."""
        group = self.defaults | saved
        if "seed" not in saved:
            group["stochastic_rounding"] |= self.defaults["stochastic_rounding"]
            rule = rule_of(self._update(group, 0, {}).rule)
            if group["state_dtype"] != torch.bfloat16 or rule.needs_float32_state:
                own = self.defaults["state_dtype"]
                group["state_dtype"] = torch.float32 if "state_dtype" in saved else own
            group["stochastic_rounding"] |= group["state_dtype"] == torch.bfloat16
        self._check(group)
        return group

    def _loaded(self, saved: Group, group: Group, param: Any, number: Any) -> Group:
        state = {key: value for key, value in saved.items() if value is not None}
        if not state:
            return state
        state["step"] = int(state.get("step", 1))  # PyTorch's SGD does not count its steps.
        dtype = param.dtype if param.dtype in _DTYPES else torch.float32
        known = {each.key: each for each in self._plan(group, 1, state, dtype, False).states}
        for key, value in state.items():
            if not torch.is_tensor(value):
                continue
            each = known.get(key)
            if each and not each.fits(value, param):
                raise ValueError(
                    f"'{key}' of parameter {number} must have shape {each.shape_beside(param)}, "
                    f"got {tuple(value.shape)}"
                )
            state[key] = _own_copy(value, each.dtype if each else value.dtype, param)
        return state

    # The step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._step()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self) -> None:
        with torch.no_grad():
            work, number = _Work(), 0
            for group in self.param_groups:
                self._check(group)
                self._gather(work, group, number)
                number += len(group["params"])
            work.run()

    def _gather(self, work: _Work, group: Group, first: int) -> None:
        # A model may have thousands of small parameters, so the usual way through is kept short.
        plans: dict[tuple[Any, ...], _Plan] = {}
        noise = policy.first_noise(group["seed"])
        for number, param in enumerate(group["params"], first):
            grad, ids = param.grad, None
            if grad is None:
                continue
            usual, sparse = param.is_cpu and param.is_contiguous(), grad.is_sparse
            if usual and type(grad) is PendingGradient and grad.uses:
                grad = grad.uses
            elif sparse and grad.sparse_dim() == 1:
                grad, ids = grad._values().contiguous(), grad._indices().contiguous()
            elif grad.layout is not torch.strided or grad.is_neg() or not grad.is_contiguous():
                grad, usual, sparse = grad.to_dense().resolve_neg(), False, False
            state = self.state[param]
            step = int(state.get("step", 0))
            key = step, len(state), param.dtype, sparse
            plan = plans.get(key) or plans.setdefault(key, self._plan(group, step, state, *key[2:]))
            states = []
            for each in plan.states:
                value = state.get(each.key)
                if each.key and (value is None or value.dtype is not each.dtype or not usual):
                    value = each.made_from(value, param)
                    work.new_states.append((state, each.key, value))
                usual = usual and (value is None or value.is_contiguous())
                states.append(value)
            tensors: list[Any] = [param, states, grad, ids]
            if not usual:
                tensors = work.packed(*tensors)
            if param.is_cpu:
                work.jobs.append((plan.settings, plan.lr, step, noise + step, number, *tensors))
                if plan.settings.needs_norms and hasattr(param, "_shard"):
                    work.of_shards[param._shard.ranks].append(len(work.jobs) - 1)
            else:
                call = plan.operator, plan.args, plan.lr, step, noise + step, number
                work.on_devices.append(_cuda.prepare(*call, *tensors))
            work.counts.append((state, step + 1))
            work.params.append(param)


def _own_copy(value: Any, dtype: Any, param: Any) -> Any:
    folder = _memory.folder_of(param)
    if param.is_cpu and not value.is_sparse and _memory.take(value, dtype, folder):
        return on_huge_pages(value)
    value = value.detach().to_dense()
    if folder is not None:
        return _memory.copied(value, _memory.zeros(value.shape, dtype, folder))
    return on_huge_pages(torch.empty_like(value, device=param.device, dtype=dtype)).copy_(value)


def _state_dtype(group: Group, rule: Rule, param_dtype: Any) -> str:
    if group["state_dtype"] is not None:
        return dtype_name(group["state_dtype"])
    halves = param_dtype != torch.float32 and group["stochastic_rounding"]
    return "bfloat16" if halves and not rule.needs_float32_state else "float32"


class _Work:
    """One step of all the parameters. Nothing changes before `run`."""

    def __init__(self) -> None:
        self.jobs: list[tuple[Any, ...]] = []
        self.of_shards = defaultdict[Any, list[int]](list)  # Jobs that need the other ranks' norms.
        self.on_devices: list[Callable[[], None]] = []
        self.params: list[Any] = []
        self.counts: list[tuple[Group, int]] = []
        self.new_states: list[tuple[Group, str, Any]] = []
        self._copies: list[tuple[Any, Any]] = []

    def packed(self, param: Any, states: list[Any], grad: Any, ids: Any) -> list[Any]:
        """Return contiguous views of the tensors, or else copies that `run` writes back."""
        # All axes but the first go in the parameter's order, so channels-last is no copy.
        order = [0, *sorted(range(1, param.ndim), key=param.stride, reverse=True)]

        def in_order(x: Any) -> Any:
            return x.permute(*order, *range(len(order), x.ndim)) if x.ndim >= len(order) > 1 else x

        def updated(x: Any) -> Any:
            view = in_order(x.detach())
            packed = view.contiguous()
            if packed is not view:
                self._copies.append((view, packed))
            return packed

        kept = [None if state is None else updated(state) for state in states]
        grad = grad if isinstance(grad, list) else in_order(grad).contiguous()
        return [updated(param), kept, grad, ids]

    def run(self) -> None:
        threads = torch.get_num_threads()
        for ranks, numbers in self.of_shards.items():
            own = [host.measure(self.jobs[k], threads) for k in numbers]
            for k, totals in zip(numbers, ranks.stack("a step", own).sum(0).tolist(), strict=True):
                self.jobs[k] += (totals,)
        host.update(self.jobs, threads)
        for call in self.on_devices:
            call()
        for view, packed in self._copies:
            view.copy_(packed)
        for state, key, value in self.new_states:
            state[key] = value
        for state, count in self.counts:
            state["step"] = count
        # Autograd must notice if it saved the old values.
        torch.autograd.graph.increment_version(self.params)

"""Making the ranks differentiate the loss that one process would have on their joined batch.

A value either holds this rank's samples, or is the same on all ranks. Where an operator sums or
averages over the batch, the ranks combine their results, so whatever follows is the same on all.
The gradient of such a value is kept in parts that add up over the ranks: a loss is seeded on rank 0
alone, and the parts are added up where they pass back into the batch, or reach an update.

Whether a blob that is fed is a batch or a scalar shows only when the net runs. So this pass works
out the *sources* of each value, and leaves the verdict to the operator WeighBatch.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from opreg.errors import Error
from opreg.graph.builder import Builder
from opreg.graph.dataflow import Access, all_operators, needed
from opreg.graph.ir import Node, Reader, Value
from opreg.graph.recurrence.lowering import inlined
from opreg.graph.schema import Effect, Schema, operator_names, schema_of
from opreg.train.distributed.batch_axis import (
    MAX_RANK,
    Axes,
    actions,
    along_of,
    batch_axis_after,
    broadcast_inputs,
    joined_axes,
)
from opreg.train.distributed.sharding import ports_of
from opreg.train.distributed.world import world


class _Facts(NamedTuple):
    """What is known of a value."""

    sources: int = 0  # A bit for each. With none, it is the same on all ranks.
    axes: Axes = (0,)  # Of the batch.
    shifts: tuple[Value, ...] = ()  # From FollowBatch. The greatest chooses among `axes`.
    followed: int = 0  # The sources that those stand for, so that a chain of sums stays linear.
    after_total: bool = False  # A reduction's result went into it.
    learned: bool = False  # It depends on a parameter.
    partial: bool = False  # It depends on a gradient that is kept in parts.


def is_update(node: Node) -> bool:
    return "update_rule" in node.schema.traits


def _reductions_by_gradient() -> dict[str, Schema]:
    schemas = list(map(schema_of, operator_names()))
    reductions = {s.name: s for s in schemas if "statistic" in s.traits}
    named = {s.name: s.traits.get("gradient_of") for s in schemas}
    named |= {s.gradient.type: name for name, s in reductions.items()}
    return {name: reductions[of] for name, of in named.items() if of in reductions}


def draw_apart(g: Builder, node: Node) -> None:
    """Add a random operator whose numbers differ on each rank. They follow its seed or its name."""
    rank, result = world().rank, node.outputs[0]
    if node.origin.device_option.HasField("random_seed"):
        option = node.origin.device_option
        option.random_seed = (option.random_seed + rank * 0x9E3779B9) % 2**32
    node.outputs[0] = own = Value(g, hint=f"{result.name}/rank{rank}")
    g.block.nodes.append(node)
    g.Alias(own, outputs=[result])
    g.Free(own, outputs=[own])


class BatchJoiner:
    """Adds the nodes of a training net to `g`, with what the ranks need around them."""

    def __init__(
        self,
        g: Builder,
        access: Access[Value],
        batch_axes: Mapping[str, int | None],
        trained: Collection[str],
        partial: Collection[str],
        local_ids: Collection[str],
    ) -> None:
        """`batch_axes` is None for a blob that holds no samples. `partial` names gradients."""
        self._g, self._batch_axes, self._trained, self._partial = g, batch_axes, trained, partial
        self._facts: dict[Value, _Facts] = {}
        self._local_ids = {x for x in [*access.reads, *access.writes] if x.name in local_ids}
        self._reductions = _reductions_by_gradient()
        self._with_gradient = {schema.name for schema in self._reductions.values()}
        self._sources: list[Value] = []
        self._optional: set[Value] = set()  # The shifts of operators that check nothing.
        self._fed = 0  # The bits of those that WeighBatch did not make.
        self._overwritten = {y.previous for y in access.writes}
        for x in access.reads:
            self._enter(x)

    def _enter(self, value: Value) -> None:
        axis = None if value.name in self._trained else self._batch_axes.get(value.name, 0)
        learned = _Facts(learned=value.name in self._trained)
        self._facts[value] = learned if axis is None else _Facts(self._source(value), (axis,))

    def _source(self, value: Value, is_fed: bool = True) -> int:
        self._sources.append(self._g.Alias(value) if value in self._overwritten else value)
        bit = 1 << len(self._sources) - 1
        self._fed |= bit * is_fed
        return bit

    def _joined(self, values: Collection[Value], broadcasts: bool = False) -> _Facts:
        each = [self._facts.get(x, _Facts()) for x in values]
        batches = [facts for facts in each if facts.sources]
        return _Facts(
            functools.reduce(int.__or__, (facts.sources for facts in each), 0),
            joined_axes([facts.axes for facts in batches], broadcasts),
            tuple({shift: None for facts in batches for shift in facts.shifts}),
            functools.reduce(int.__or__, (facts.followed for facts in batches), 0),
            *(any(facts[i] for facts in each) for i in (4, 5, 6)),
        )

    def _sources_of(self, bits: int) -> list[Value]:
        sources = []
        while bits:
            sources.append(self._sources[bits.bit_length() - 1])
            bits ^= 1 << bits.bit_length() - 1
        return sources

    def _weigh(
        self, inputs: Sequence[Value | None], facts: _Facts, todo: list[str], subject: str
    ) -> list[Value]:
        after_total = facts.after_total and bool(facts.sources & self._fed)
        options = {"actions": todo, "after_total": after_total, "subject": subject}
        shifts = facts.shifts if len(set(todo)) > 1 else ()  # Else no axis makes a difference.
        options |= {"labels": len(inputs) - 1, "shifts": len(shifts)}
        others = *shifts, *self._sources_of(facts.sources)
        return self._g.WeighBatch(*inputs, *others, outputs=3, **options)

    def seed(self, loss: Value, seed: Value) -> None:
        """Count a loss that is the same on all ranks once, by zeroing its seed on the others."""
        g, facts, subject = self._g, self._joined([loss]), f"the loss '{loss.name}'"
        if facts.partial:
            raise Error(
                f"cannot distribute {subject}: it depends on the gradient of a parameter, or on "
                "one that passed through a statistic of the batch"
            )
        weight, *_ = self._weigh([loss], facts, ["seed"] * MAX_RANK, subject)
        g.Mul(seed, g.CastLike(weight, seed), outputs=[seed], broadcast=1)
        self._facts[seed] = facts._replace(learned=False)

    def add_up(self, gradients: list[Value], bucket_bytes: int) -> None:
        self._g.AllreduceInBuckets(*gradients, outputs=gradients, bucket_bytes=bucket_bytes)
        self._facts |= dict.fromkeys(gradients, _Facts(learned=True, partial=True))

    def add(self, node: Node, matters: bool) -> None:
        """Add a node. One that no update depends on, such as a metric, stays as it is."""
        g, access = self._g, node.access
        facts = self._joined(access.reads)
        is_forward = not node.origin.is_gradient_op
        is_random = is_forward and Effect.RANDOM in node.effects and not is_update(node)
        is_input = is_forward and (
            Effect.EXTERNAL in node.effects or (is_random and not node.inputs)
        )
        is_input = is_input and not (facts.sources or facts.learned or facts.after_total)
        after = facts._replace(axes=tuple(batch_axis_after(node, axis) for axis in facts.axes))
        if matters and is_forward and not is_update(node):
            self._refuse_shared_ids(node)
        if matters and is_forward and facts.sources and (node.blocks or node.has("scoped")):
            self._refuse_nested_mixing(node)
        self._facts |= dict.fromkeys(access.writes, after)
        reduction = None if is_forward else self._reductions.get(node.type)
        if is_random and (facts.sources or is_input):
            draw_apart(g, node)
        elif matters and node.schema.traits.get("statistic") == "moments":
            self._normalize(node, facts)
        elif matters and is_forward and along_of(node):
            self._reduce(node, facts, after)
        elif matters and reduction:
            self._reduce_backward(node, reduction)
        else:
            g.block.nodes.append(node)
        if matters and is_forward and not is_update(node):
            self._follow_broadcast(node)
        for y in access.writes:
            if is_input or y.name in self._trained:
                self._enter(y)
            elif y.name in self._partial:
                self._facts[y] = self._facts[y]._replace(partial=True)

    def _refuse_nested_mixing(self, node: Node) -> None:
        """Ranks may take other branches, so they cannot join anything inside one."""
        access = node.access
        same = {x.name for x in access.reads if not self._joined([x]).sources}
        same -= {y.name for y in access.writes}
        for op in all_operators(inlined([node.origin])):
            inner = Reader(self._g).node(op)
            if along_of(inner) and not same.issuperset(op.input):
                weights = inner.has("weights") and inner.ports()[inner.schema.traits["weights"]]
                if not weights or weights.name not in same or inner.arg("trans_a"):
                    raise Error(
                        f"cannot distribute {op.type} inside {node.type}: it may mix the samples "
                        "of a batch, which can be followed only outside branches and loops"
                    )

    def _refuse_shared_ids(self, node: Node) -> None:
        """Samples that are put together by an id may have their fellows on other ranks."""
        ports = ports_of(node)
        ids = ports.get("segment_ids")
        target = [ports[name] for name in ("data", "data_to_infer_dim") if name in ports]
        if ports.keys() & {"slices", "updates", "values"} and not self._joined(target).sources:
            ids = ports.get("indices")
        if ids and ids not in self._local_ids and self._joined([ids]).sources:
            raise Error(
                f"cannot distribute {node.type}: it would mix the samples of ranks that share an "
                f"id in '{ids.name}'. If each rank's ids mean rows of its own, name that blob in "
                "`local_ids`"
            )
        numbers_bags = [port.name for port in node.schema.outputs] == ["segment_ids"]
        if numbers_bags or (len(node.inputs) == 1 and node.inputs[0] in self._local_ids):
            self._local_ids.update(node.outputs)

    def _follow_broadcast(self, node: Node) -> None:
        each = {x: self._joined([x]) for x in broadcast_inputs(node)}
        each = {x: facts for x, facts in each.items() if facts.sources}
        if not each:
            return
        y, axes = node.outputs[0], [facts.axes[0] for facts in each.values()]
        sources = {x: self._sources_of(each[x].sources & ~each[x].followed) for x in each}
        shift = self._g.FollowBatch(
            y,
            *(value for x in each for value in (x, *each[x].shifts, *sources[x])),
            shifts=[len(facts.shifts) for facts in each.values()],
            sources=list(map(len, sources.values())),
            axis=node.arg("axis"),
            axes=None if None in axes or node.has("along") else axes,
            subject=f"{node.type} (writing {y.name!r})",
        )
        if len(each) == 1:
            self._optional.add(shift)
        moved = self._joined(each, broadcasts=True)
        self._facts[y] = self._facts[y]._replace(
            axes=moved.axes, shifts=(shift,), followed=moved.sources
        )

    def drop_unread_shifts(self) -> None:
        """Most broadcasts of a batch against a parameter lead to nothing that names an axis."""
        nodes = self._g.block.nodes
        roots = {i for i, node in enumerate(nodes) if self._optional.isdisjoint(node.outputs)}
        nodes[:] = [nodes[i] for i in needed([node.access for node in nodes], [], roots)]

    def _weigh_reduction(self, node: Node, facts: _Facts, todo: list[str], y: str) -> list[Value]:
        ports = node.ports()
        inputs = [ports[node.schema.traits.get("weights", node.schema.inputs[0].name)]]
        if "weighted_mean" in todo:
            inputs += node.inputs[1 : 2 if node.arg("average_by_batch_size") else 3]
        return self._weigh(inputs, facts, todo, f"{node.type}{y and f' (writing {y!r})'}")

    def _reduce(self, node: Node, facts: _Facts, after: _Facts) -> None:
        g, traits, result = self._g, node.schema.traits, node.outputs[-1]
        if "weights" in traits:
            # Weights that are fed are taken for a batch only where the product runs along one.
            weights = self._joined([node.ports()[traits["weights"]]])
            runs_along = node.arg("trans_a") == (facts.axes[0] == 0)
            facts = weights if weights.learned or runs_along else _Facts()
        elif along_of(node) == "like" and self._joined(node.inputs[1:]).sources:
            return g.block.nodes.append(node)
        todo = actions(node, facts.axes)
        if node.schema.gradient.kind == "rule" and node.type not in self._with_gradient:
            todo = [each if each == "keep" else "refuse" for each in todo]
        combines = set(todo) - {"keep", "refuse"}
        if facts.sources and set(todo) != {"keep"}:
            weight, source, shift = self._weigh_reduction(node, facts, todo, result.name)
        g.block.nodes.append(node)
        if facts.sources and combines:
            g.CombineBatches(result, weight, outputs=[result], average=combines != {"sum"})
            sources = self._source(source, False) * ("keep" in todo)
            after = after._replace(sources=sources, shifts=(shift,) if facts.shifts else ())
        if combines or ("weights" not in traits and not facts.sources):
            self._facts[result] = after._replace(after_total=True)

    def _reduce_backward(self, node: Node, forward: Schema) -> None:
        """The gradient operator reads what the reduction did, and so comes to the same verdict."""
        g, recipe = self._g, forward.gradient
        if forward.traits["statistic"] == "moments":
            return self._normalize_backward(node, forward)
        if recipe.kind == "recipe":
            ports = dict(zip(recipe.inputs, node.inputs, strict=False))
            inputs = [ports.get(port.name) for port in forward.inputs]
            at = recipe.inputs.index(f"d{forward.outputs[-1].name}")
        else:
            inputs, at = node.inputs[:-2], -1
        reduction = Node(forward.name, inputs, [], node.args, node.origin)
        facts = self._joined(reduction.access.reads)
        todo, dy = actions(reduction, facts.axes), node.inputs[at]
        if facts.sources and (combines := set(todo) - {"keep", "refuse"}):
            weight, *_ = self._weigh_reduction(reduction, facts, todo, "")
            node.inputs[at] = g.CombineBatches(dy, weight, average=combines != {"sum"}, gradient=1)
            if "keep" not in todo[:MAX_RANK] and self._joined([dy]).learned:
                self._mark_partial(node)
        g.block.nodes.append(node)

    def _mark_partial(self, node: Node) -> None:
        self._facts |= {y: self._facts[y]._replace(partial=True) for y in node.access.writes}

    def _takes_moments(self, node: Node, facts: _Facts) -> bool:
        own = node.arg("num_batches") == 1 and set(actions(node, facts.axes)) != {"keep"}
        return own and bool(facts.sources)

    def _normalize(self, node: Node, facts: _Facts) -> None:
        """Find this rank's moments, combine them, and normalize by the result."""
        g, (x, scale, bias, mean, variance, *_) = self._g, node.inputs
        if not self._takes_moments(node, facts):
            return g.block.nodes.append(node)
        own: dict[str, Any] = node.args | {"momentum": 0.0, "unbiased": 0}
        _, *moments = g.call(node.type, x, scale, bias, mean, variance, outputs=3, **own)
        outputs = [y or True for y in [*node.outputs, *[None] * 4][1:5]]
        options = {key: node.arg(key) for key in ("epsilon", "momentum", "unbiased")}
        results = g.CombineMoments(
            *moments, g.Size(x), mean, variance, outputs=[*outputs, True], **options
        )
        self._facts |= dict.fromkeys(results, _Facts(learned=facts.learned))
        inputs = x, scale, bias, results[2], results[4]
        g.call(node.type, *inputs, outputs=node.outputs[:1], **node.args | {"is_test": 1})

    def _normalize_backward(self, node: Node, forward: Schema) -> None:
        g, x = self._g, node.inputs[0]
        if not self._takes_moments(
            Node(forward.name, [x], [], node.args, node.origin), self._joined([x])
        ):
            return g.block.nodes.append(node)
        self._mark_partial(node)
        outputs = [y or True for y in [*node.outputs, None, None][1:3]]
        _, *parts = g.call(node.type, *node.inputs, outputs=[True, *outputs], **node.args)
        # The operator divides sums by its own count and by `num_batches`, which must be 2 or more.
        size = g.Size(x)
        sums = [g.Scale(g.CombineBatches(y, size, average=1, gradient=1), scale=2.0) for y in parts]
        args = node.args | {"num_batches": 2}
        g.call(node.type, *node.inputs, *sums, outputs=[node.outputs[0] or True], **args)

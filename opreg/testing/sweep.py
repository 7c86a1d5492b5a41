"""Throws wrong calls at operators: `python -m opreg.testing.sweep [OPERATOR_OR_FAMILY ...]`.

Valid calls come from each operator's records, their gradient nets and their scenarios, and are
then mutated. Each must succeed or raise an `opreg.Error` that changes nothing. The work is
done in child processes, each in a temporary folder, so that a crash or a hang names its call.
"""

import argparse
import collections
import contextlib
import functools
import gc
import mmap
import os
import pickle
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from hypothesis import strategies as st

from opreg.errors import Error
from opreg.graph.arguments import argument_values
from opreg.graph.autodiff.table import load_builtin_rules
from opreg.graph.net import Net
from opreg.graph.schema import Effect, operator_names, schema_of
from opreg.graph.tensors import OBJECT
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef
from opreg.runtime import settings
from opreg.runtime.workspace import Runnable, Workspace
from opreg.testing import backends
from opreg.testing.cases import Draw, Mode
from opreg.testing.checks import Trial
from opreg.testing.gradients import Function
from opreg.testing.mutations import Call, Mutator
from opreg.testing.records import Record, gradient_operators, recorded_operators, records_of
from opreg.testing.runner import draw_examples
from opreg.testing.wrong_calls import check_call, check_derived_nets

BATCH = 20  # Operators to a process.
MEMORY = 512 << 20  # Bytes that a process may add.
PATIENCE = 3  # CPU-seconds for one call.
MOST_FAULTS = 3  # For one operator.


class _Recorder(Workspace):
    """Runs operators one at a time, and shows each call to `visit` first."""

    def __init__(self, visit: Callable[[Call], None], blobs: dict[str, Any] | None = None) -> None:
        super().__init__(blobs, seed=0)
        self._visit = visit

    def run(self, runnable: Runnable) -> None:
        given: Any = runnable.Proto() if isinstance(runnable, Net) else runnable
        ops = given.op if isinstance(given, NetDef) else given
        for op in [ops] if isinstance(ops, OperatorDef) else ops:
            nested = any(argument.HasField("n") for argument in op.arg)
            blobs = {
                name: self.tensor(name) if self.tensor(name).data_type == OBJECT else self[name]
                for name in self
                if nested or name in op.input
            }
            self._visit(Call(op.type, op.input[:], op.output[:], argument_values(op.arg), blobs))
            super().run(op)


def _gradient_call(trial: Trial, op_type: str) -> Call:
    """Call a gradient operator that autodiff did not use, matching its inputs by their names."""
    blobs = {port.name: x for port, x in zip(trial.schema.inputs, trial.case.inputs, strict=False)}
    results = trial.run()
    for port, y in zip(trial.schema.outputs, results, strict=False):
        blobs |= {port.name: y, f"d{port.name}": y}
    schema = schema_of(op_type)
    inputs = [port.name for port in schema.inputs if port.least or blobs.get(port.name) is not None]
    blobs = {name: results[0] if blobs.get(name) is None else blobs[name] for name in inputs}
    outputs = [f"result{j}" for j in range(len(schema.outputs))]
    return Call(op_type, inputs, outputs, dict(trial.case.args), blobs)


class _Journal:
    """What a process was doing, in memory that its parent can read once it is dead."""

    def __init__(self, names: Sequence[str]) -> None:
        self._memory = mmap.mmap(-1, 16 << 20)
        self.pending = list(names)
        self.calls = 0  # Of the first pending operator.
        self.current: Call | None = None
        self.accepted: dict[str, int] = {}
        self.refused: dict[str, int] = {}
        self.faults: dict[str, list[str]] = {}
        self.save()

    def save(self) -> None:
        self._memory.seek(0)
        pickle.dump({key: x for key, x in vars(self).items() if key != "_memory"}, self._memory)

    def load(self) -> None:
        vars(self).update(pickle.loads(self._memory))

    def add_fault(self, text: str) -> None:
        self.faults.setdefault(self.pending[0], []).append(text)

    def has_enough_faults(self) -> bool:
        return len(self.faults.get(self.pending[0], ())) >= MOST_FAULTS

    def finish_operator(self) -> None:
        self.pending, self.calls, self.current = self.pending[1:], 0, None
        self.save()


class _Worker:
    """Sweeps one operator, from where the journal says that the last process stopped."""

    def __init__(self, name: str, journal: _Journal, options: argparse.Namespace) -> None:
        self._name, self._journal, self._options = name, journal, options
        self._seed = zlib.crc32(f"{name} {options.seed}".encode())
        self._mutator, self._rng = Mutator(self._seed), random.Random(self._seed)
        self._backends = [*backends.all_backends()[:-1] * 3, backends.SEVERAL_THREADS]
        self._gradients = {each for each, of in gradient_operators().items() if of == name}
        # Whether there are operators that only the second order reaches.
        self._goes_deeper = not self._gradients.isdisjoint(gradient_operators().values())
        self._position = 0
        self._later: list[Call] = []

    def run(self) -> None:
        for record in records_of(self._name):
            replay = functools.partial(self._replay, record)
            draw_examples(replay, self._options.examples, self._seed, shrink=False)
        for call in self._later:
            self._sweep(call)

    def _replay(self, record: Record, data: st.DataObject) -> None:
        pick = random.Random(self._seed + data.draw(st.integers(0, 2**32))).choice
        dtype = pick(record.dtypes + [each for each in record.dtypes if each == np.float32] * 4)
        d = Draw(data.draw, dtype, pick([Mode.ORDINARY] * 6 + [Mode.EMPTY, Mode.LOWEST_RANK]))
        if record.cases is None:
            with contextlib.suppress(AssertionError):  # A mutated call may have written a file.
                record.function(d, _Recorder(self._visit))
            return
        trial = Trial(record, record.draw_case(d), d.dtype)
        function = Function([trial.op], trial.feeds, trial.gradient_outputs)
        if trial.has_gradients and (pullback := trial.pullback()).seeds:
            function = pullback.function
            if pick([True, False, False]) or self._goes_deeper:
                with contextlib.suppress(Error):  # A plug-in may stop at the first order.
                    function = pullback.second_order().function
        _Recorder(self._visit, function.inputs).run(function.ops)
        for name in sorted(self._gradients - {op.type for op in function.ops}):
            self._visit(_gradient_call(trial, name))

    def _visit(self, call: Call) -> None:
        if call.type != self._name and records_of(call.type):
            return
        # A scenario's files are gone once it ends. Other calls wait, so as not to disturb it.
        if Effect.EXTERNAL in schema_of(call.type).effects and not call.has_objects:
            self._sweep(call)
        else:
            self._later.append(call)

    def _sweep(self, valid: Call) -> None:
        journal = self._journal
        for _ in range(self._options.mutations):
            call, backend = self._mutator.mutated(valid), self._rng.choice(self._backends)
            self._position += 1
            if self._position <= journal.calls or journal.has_enough_faults():
                continue
            journal.calls = self._position
            journal.current = Call(call.type, call.inputs, call.outputs, call.args, call.arrays)
            journal.save()
            signal.setitimer(signal.ITIMER_PROF, PATIENCE)
            loops = "loop" in schema_of(call.type).traits
            signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE / 5 * loops)
            try:
                with backend.active():
                    accepted = check_call(call)
                    if accepted and self._position % 3 == 0:
                        check_derived_nets(call)
                counts = journal.accepted if accepted else journal.refused
                counts[call.type] = counts.get(call.type, 0) + 1
            except Exception as error:
                journal.add_fault(f"{type(error).__name__} on {backend}: {error}\n{call}")
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_PROF, 0)
        journal.current = None
        journal.save()


def _stop_loop(*_: object) -> NoReturn:
    raise Error("a While may be endless by right, as long as a signal can stop it")


def _confine(folder: str) -> None:
    """Keep this process's files and output in a folder, and cap its memory."""
    os.chdir(folder)
    tempfile.tempdir = folder
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(FileNotFoundError):
        used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY, used + MEMORY))
    signal.signal(signal.SIGVTALRM, _stop_loop)


def _work(journal: _Journal, options: argparse.Namespace, folder: str) -> NoReturn:
    status = 1
    try:
        _confine(folder)
        warnings.simplefilter("ignore")
        np.seterr(all="ignore")
        while journal.pending:
            signal.alarm(1800)  # For a hang that takes no CPU time.
            _Worker(journal.pending[0], journal, options).run()
            journal.finish_operator()
        status = 0
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(status)


def sweep_operators(names: Sequence[str], options: argparse.Namespace) -> _Journal:
    """Sweep in a child process, and in a new one after each crash."""
    journal = _Journal(names)
    while journal.pending:
        with tempfile.TemporaryDirectory() as folder:
            child = os.fork()
            if child == 0:
                _work(journal, options, folder)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            log = Path(folder, "log").read_text(errors="replace")
        journal.load()
        if journal.pending:
            ending = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            what = "Hang" if ending in ("SIGPROF", "SIGALRM") else f"Crash, {ending}"
            journal.add_fault(f"{what}\n{journal.current or 'in a valid call'}\n{log[-6000:]}")
            if journal.current is None or journal.has_enough_faults():
                journal.finish_operator()
    return journal


def _chosen(names: Sequence[str]) -> Iterator[str]:
    families = {schema_of(name).family for name in recorded_operators()}
    for name in set(names) - families:
        if not records_of(schema_of(name).name):
            raise Error(f"{name} has no record; name the operator that it is a gradient of")
    for name in recorded_operators():
        if not names or name in names or schema_of(name).family in names:
            yield name


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m opreg.testing.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="operators or families; by default all")
    parser.add_argument("--examples", type=int, default=6, help="valid cases for each record")
    parser.add_argument("--mutations", type=int, default=25, help="wrong calls for each valid one")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    settings.set_num_threads(1)
    accepted: collections.Counter[str] = collections.Counter()
    refused: collections.Counter[str] = collections.Counter()
    faults = 0
    names = list(_chosen(options.names))
    # What every process would otherwise load, or copy, for itself.
    load_builtin_rules()
    draw_examples(lambda data: data.draw(st.none()), 3, 0)
    gc.freeze()
    for start in range(0, len(names), BATCH):
        journal = sweep_operators(names[start : start + BATCH], options)
        accepted.update(journal.accepted)
        refused.update(journal.refused)
        for name, texts in journal.faults.items():
            faults += len(texts)
            for text in texts:
                print(f"{name}: {text}\n".encode(errors="replace").decode(), flush=True)
    reached = accepted + refused
    missed = [] if options.names else [name for name in operator_names() if name not in reached]
    print(
        f"{reached.total()} calls of {len(reached)} operators, with seed {options.seed}: "
        f"{accepted.total()} accepted, {refused.total()} refused, {faults} faults"
    )
    if missed:
        print("Never reached:", *missed)
    return int(bool(faults or missed))


if __name__ == "__main__":
    sys.exit(main())

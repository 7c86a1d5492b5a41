"""Run a model on arrays from .npy files.

The outputs are printed, or with -o written to an .npz, .npy or .safetensors file.
"""

import argparse

import numpy as np

from opreg.cli import _models
from opreg.errors import Error, warn
from opreg.io.files import printable
from opreg.io.weights import format_for, save_array, save_weights
from opreg.runtime.int8 import Int8Tensor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _models.add_model(parser)
    _models.add_inputs(parser, shapes=False)
    parser.add_argument("-o", dest="target", metavar="OUT.npz", help="where to write the outputs")
    _models.add_running(parser)


def run(args: argparse.Namespace) -> None:
    model = _models.open_model(args)
    model.check(args.allow_external)
    inputs = _models.input_arrays(model, args)
    unfed = [name for name in model.inputs(inputs) if name not in inputs]
    flags = " ".join(f"--input {name}=FILE.npy" for name in unfed)
    if set(unfed) - model.provided():
        hint = "" if model.provided() or len(unfed) == 1 else ", or else its init net or weights"
        raise Error(f"the model needs {flags}{hint}")
    if unfed:
        warn(f"without {flags}, the model runs on what its init net puts there")
    predictor = _models.open_predictor(model, args, inputs)
    results = (y.dequantized() if isinstance(y, Int8Tensor) else y for y in predictor.run(inputs))
    outputs = dict(zip(predictor.outputs, results, strict=True))
    if args.target is None:
        for name, value in outputs.items():
            array = np.asarray(value)
            print(f"{printable(name)}: {array.dtype}{list(array.shape)}\n{array}")
    elif not args.target.lower().endswith(".npy"):
        save_weights(outputs, args.target, format_for(args.target) or "npz")
    elif len(outputs) == 1:
        save_array(outputs.popitem()[1], args.target)
    else:
        raise Error(f"a .npy file holds one array: choose among {list(outputs)} with --output")

"""Whole image classifiers, from a fed image to fetched scores."""

import os
from functools import partial

from benchmarks import networks
from benchmarks.harness import Step, uniform, workload


def opreg_step(model: str, side: int, batch: int) -> Step:
    import opreg

    predictor = opreg.Predictor(*getattr(networks, model)(side).netdefs())
    return partial(predictor.run, [uniform(batch, 3, side, side)])


def onnxruntime_step(model: str, side: int, batch: int) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 0))
    session = onnxruntime.InferenceSession(getattr(networks, model)(side).onnx(), options)
    return partial(session.run, None, {"image": uniform(batch, 3, side, side)})


for model in ("resnet50", "mobilenet_v2", "squeezenet", "inception"):
    for suffix, side, batch in [("", 224, 1), ("_160", 160, 1), ("_batch8", 224, 8)]:
        workload(model + suffix, "opreg")(partial(opreg_step, model, side, batch))
        workload(model + suffix, "onnxruntime")(partial(onnxruntime_step, model, side, batch))

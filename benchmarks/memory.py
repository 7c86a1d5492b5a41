"""Peak and settled memory of a process that loads ResNet-50 from files and serves it. Linux only.

python -m benchmarks.memory [PYTHON_WITH_ONNXRUNTIME]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import networks

LOADERS = {
    "opreg": "import opreg; run = opreg.Predictor('init.pb', 'predict.pb').run; fed = [x]",
    "onnxruntime": "import functools, onnxruntime; fed = {'image': x}; "
    "run = functools.partial(onnxruntime.InferenceSession('model.onnx').run, None)",
}
SERVER = """
import numpy as np
x = np.ones((1, 3, 224, 224), np.float32)
{}
for _ in range(5):
    run(fed)
status = dict(line.split(":") for line in open("/proc/self/status"))
print(*(int(status[key].split()[0]) // 1024 for key in ("VmHWM", "VmRSS")))
"""


def main() -> None:
    pythons = {"opreg": sys.executable, "onnxruntime": (sys.argv[1:] or [sys.executable])[0]}
    model = networks.resnet50()
    with tempfile.TemporaryDirectory() as folder:
        for name, net in zip(("init.pb", "predict.pb"), model.netdefs(), strict=True):
            Path(folder, name).write_bytes(net.SerializeToString())
        Path(folder, "model.onnx").write_bytes(model.onnx())
        for library, loader in LOADERS.items():
            command = [pythons[library], "-c", SERVER.format(loader)]
            peak, settled = subprocess.check_output(command, cwd=folder, text=True).split()
            print(f"{library}: peak {peak} MiB, while serving {settled} MiB")


if __name__ == "__main__":
    main()

"""The commands that the first-time user meets, and scripts written for Caffe2."""

import re
import subprocess
import sys
from unittest import mock

import numpy as np
from paths import PROGRAMS

import opreg
from opreg.compat import visualize

SCRIPT = """
import sys
import caffe2.python.core
import numpy as np
import opreg.workspace
from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace

assert workspace is opreg.workspace and caffe2.python.core is core
workspace.GlobalInit(["caffe2", "--caffe2_log_level=0"])
with core.DeviceScope(core.DeviceOption(caffe2_pb2.CPU)):
    workspace.FeedBlob("x", np.float32([-1, 2]))
    workspace.RunOperatorOnce(core.CreateOperator("Relu", "x", "y"))

def test_relu():
    assert workspace.blobs["y"].tolist() == [0, 2]

if __name__ == "__main__":
    print(workspace.blobs["y"], sys.argv[1:])
    from caffe2.python import dataset
"""


def command(*arguments, cwd=None, module="opreg"):
    return subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
    )


def test_the_demo_learns_and_saves_a_float16_table(tmp_path):
    result = command("demo", "-o", tmp_path / "model")
    assert float(re.search(r"^AUC (0\.\d{4})$", result.stdout, re.M)[1]) >= 0.91
    files = [tmp_path / "model" / name for name in ("init_net.pb", "predict_net.pb")]
    (table,) = opreg.Predictor(*files, outputs=["table"]).run([np.int64([1]), np.int32([1])])
    assert table.dtype == np.float16


def test_exec_runs_a_script_and_names_a_missing_module(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = command("exec", tmp_path / "script.py", "--", "--help")
    assert (result.returncode, result.stdout) == (1, "[0. 2.] ['--', '--help']\n")
    assert "no counterpart of Caffe2's module caffe2.python.dataset" in result.stderr


def test_a_script_from_caffe2s_day_gives_caffe2s_result():
    result = command("exec", PROGRAMS / "old_script.py")
    assert result.stdout.splitlines()[-1] == "RESULT 0.2621 0.5706 0.6109 0.1691"


def test_a_scripts_worker_processes_find_caffe2_too(tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing\n"
        "from caffe2.python import core\n"
        "def work():\n"
        "    print(core.__name__)\n"
        "if __name__ == '__main__':\n"
        "    worker = multiprocessing.get_context('spawn').Process(target=work)\n"
        "    worker.start()\n"
        "    worker.join()\n"
    )
    assert command("exec", tmp_path / "script.py").stdout == "opreg.core\n"


def test_the_pytest_option(tmp_path):
    (tmp_path / "test_old.py").write_text(SCRIPT)
    plugin = ["-p", "no:opreg", "-p", "opreg.compat.pytest_plugin"]  # Installed or not.
    assert "1 passed" in command(*plugin, "--caffe2", cwd=tmp_path, module="pytest").stdout


def test_every_mapped_module_exists():
    from opreg.compat.modules import MODULES

    assert all(__import__(module) for module in MODULES.values())


def test_ops_lists_and_describes():
    assert re.search(r"^optimizers +SparseAdadelta ", command("ops").stdout, re.M)
    assert "decay (float = 0.95)" in command("ops", "Adadelta").stdout
    result = command("ops", "Adadleta")
    assert result.returncode != 0 and "did you mean 'Adadelta'" in result.stderr


def test_check_prints_a_table_and_fails_with_a_record(tmp_path):
    (tmp_path / "wrong.py").write_text(
        "from opreg.testing import record\nrecord('Abs')(lambda x: x)"
    )
    result = command("check", "ReluGradient", "Abs", "--records", "wrong", cwd=tmp_path)
    assert re.search(r"Relu +elementwise +\d+ +[\d.]+ +ok +second order", result.stdout)
    assert result.returncode == 1 and result.stdout.endswith("1 passed, 1 failed\n")


def test_the_tutorials_imports(tmp_path):
    (tmp_path / "script.py").write_text(
        "from caffe2.python import core, models, visualize, workspace\n"
        "from caffe2.python.modeling.parameter_info import ParameterTags\n"
        "from caffe2.python.models import squeezenet\n"
    )
    assert (
        "module caffe2.python.models.squeezenet" in command("exec", tmp_path / "script.py").stderr
    )


def test_visualize_lays_images_out_as_tiles(monkeypatch):
    pyplot = mock.Mock()
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", pyplot)
    images = np.array([0, 8, 2, 2, 4, 4]).reshape(3, 1, 1, 2)
    sheet = np.array([[0, 8, 0, 2, 2], [0] * 5, [4, 4, 0, 0, 0]]) / 8

    def shown():
        return pyplot.imshow.call_args.args[0]

    visualize.NCHW.ShowMultiple(images, bg_func=np.min)
    np.testing.assert_array_equal(shown(), sheet)
    visualize.NHWC.ShowChannels(visualize.ChannelLast(images[:, 0]), bg_func=np.min)
    np.testing.assert_array_equal(shown(), sheet)
    visualize.NCHW.ShowSingle(images[:, 0])
    assert (shown() * 8).tolist() == [[[0, 2, 4], [8, 2, 4]]]

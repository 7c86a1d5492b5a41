"""The sweep finds no fault in any operator, and would find one of each kind."""

import subprocess
import sys
import textwrap

import pytest

SWEEP = [sys.executable, "-m", "opreg.testing.sweep"]


def test_no_wrong_call_crashes_hangs_or_changes_its_inputs(tmp_path):
    options = ["--examples=3", "--mutations=12"]
    result = subprocess.run([*SWEEP, *options], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("os.abort()", "Crash, SIGABRT"),
        ("while True: pass", "Hang"),
        ("1 / 0", "ZeroDivisionError"),
        ("call.workspace[call.inputs[0]] = 'new'; raise opreg.Error('no')", "'x' was changed"),
    ],
)
def test_a_fault_is_reported_with_its_call(fault, report, tmp_path):
    script = f"""
        import os, opreg
        from opreg.graph.schema import Parameter, Port
        from opreg.runtime.procedures import procedure
        from opreg.testing import record, sweep

        @procedure("Faulty", family="test", inputs=[Port("X")], outputs=[Port("Y")],
                   parameters=[Parameter("stride", "", "int", 1)])
        def faulty(call):
            def run():
                if call.args["stride"] == 0:
                    {fault}
                call.workspace[call.outputs[0]] = call.workspace[call.inputs[0]]
            return run

        record("Faulty", dtypes=["float32"])(lambda x: x)
        sweep.PATIENCE, sweep.MOST_FAULTS = 0.2, 1
        raise SystemExit(sweep.main(["Faulty", "--mutations=100"]))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert report in result.stdout, result.stdout + result.stderr
    assert "stride=0" in result.stdout

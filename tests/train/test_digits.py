"""The example of a small CNN learns."""

import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples" / "digits.py"


def test_the_cnn_learns_to_read_digits():
    main = runpy.run_path(str(EXAMPLE))["main"]
    assert main(steps=0) < 0.3
    assert main(steps=600) > 0.95

"""The example of a small CNN learns."""

import runpy

from paths import ROOT

EXAMPLE = ROOT / "examples" / "digits.py"


def test_the_cnn_learns_to_read_digits():
    main = runpy.run_path(str(EXAMPLE))["main"]
    assert main(steps=0) < 0.3
    assert main(steps=600) > 0.95

"""Where the tests find the checkout's other files."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
PROGRAMS = ROOT / "tests/programs"

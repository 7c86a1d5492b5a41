"""`python -m opreg` is the `opreg` command."""

import sys

from opreg.cli import main

if __name__ == "__main__":
    sys.exit(main())

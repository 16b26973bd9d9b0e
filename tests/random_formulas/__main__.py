"""The long mode: `python -m tests.random_formulas --count 3000 --jobs 4`."""

import sys

from ..random_programs.runner import main

if __name__ == "__main__":
    sys.exit(main(__package__, "functions", ["traced"]))

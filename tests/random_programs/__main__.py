"""The long mode: `python -m tests.random_programs --count 2000 --jobs 4`."""

import sys

from .runner import main

if __name__ == "__main__":
    sys.exit(main(__package__, "kernels"))

"""Each test prints stages of the compiler, and filecheck holds that text to the test's comments."""

import os
import shlex
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]
here = Path(__file__).resolve().parent

config.name = "wavegen"
config.test_format = lit.formats.ShTest()
config.suffixes = [".py"]
config.excludes = ["lit.cfg.py", "cases.py"]
config.test_source_root = str(here)
config.test_exec_root = str(here.parent / "build" / "lit")

config.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(here.parent), os.environ.get("PYTHONPATH")]))
config.environment["WAVEGEN_CACHE_DIR"] = str(Path(config.test_exec_root, "kernels"))

# Both come from the Python that runs lit, whatever the path holds.
python = shlex.quote(sys.executable)
config.substitutions += [("%python", python), ("%filecheck", f"{python} -m filecheck")]

"""Each test prints stages of the compiler, and filecheck holds that text to the test's comments."""

import importlib
import os
import sys
from pathlib import Path

config = globals()["config"]
checkout = str(Path(__file__).resolve().parent.parent)

sys.path.insert(0, checkout)  # installed or not, this is the wavegen under test
importlib.import_module("wavegen.lit").configure(config, __file__, build="../build/lit")
config.name = "wavegen"
config.excludes.append("cases.py")
config.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [checkout, config.environment.get("PYTHONPATH")]))

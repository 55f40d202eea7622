"""Loads the `laneway` package that holds this one. `laneway run` may start a Python in which it is not installed."""

import importlib.util
import sys
from pathlib import Path

_spec = importlib.util.spec_from_file_location("laneway", Path(__file__).parents[2] / "__init__.py")
if "laneway" not in sys.modules and _spec is not None and _spec.loader is not None:
    sys.modules["laneway"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["laneway"])

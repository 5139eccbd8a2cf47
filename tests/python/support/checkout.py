"""The files of the project that are not installed."""

import runpy
from pathlib import Path
from types import SimpleNamespace

CHECKOUT = Path(__file__).resolve().parents[3]


def load_script(path, run_name=None):
    """Runs an example or a benchmark, and gives what it has defined."""
    return SimpleNamespace(**runpy.run_path(str(CHECKOUT / path), run_name=run_name))

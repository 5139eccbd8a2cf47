"""`python -m seqkern.transformers.serve ARGUMENTS` is `transformers serve ARGUMENTS`, with each model patched.

That command takes only its own names for attention. The processes that it starts import this module again.
"""

import sys
from typing import Any

from transformers.cli.serving import model_manager
from transformers.cli.transformers import app

from seqkern.transformers import patch

_LOADER: Any = getattr(model_manager, "ModelLoader", model_manager.ModelManager)  # One class in 5.17, two later.
_load_stock_model = _LOADER._load_model


def _load_model(loader: Any, *arguments: Any, **keywords: Any) -> Any:
    model = _load_stock_model(loader, *arguments, **keywords)
    return patch(model) if loader.attn_implementation is None else model


_LOADER._load_model = _load_model

if __name__ == "__main__":
    app(["serve", *sys.argv[1:]], prog_name="transformers")

"""Published test data, which lives beside the checkout."""

import json

import pytest

from support.checkout import CHECKOUT

FOLDER = CHECKOUT.parent / "shared" / "vectors"


def read_vectors(name):
    path = FOLDER / f"{name}.json"
    if not path.exists():
        pytest.skip(f"no shared/vectors/{path.name} beside the checkout")
    return json.loads(path.read_text())

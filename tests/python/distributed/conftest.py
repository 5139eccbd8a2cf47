import pytest

from support.ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """Where `device` is "cuda", they share one GPU."""
    with Ranks(tmp_path_factory.mktemp("ranks"), 4) as started:
        yield started

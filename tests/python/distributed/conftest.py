import pytest

import seqkern as sk
from support.ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    with Ranks(tmp_path_factory.mktemp("ranks"), 4) as started:
        yield started


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """With "cuda", the ranks share one GPU."""
    if request.param not in sk.backends():
        pytest.skip("the CUDA back end is not usable here")
    return request.param

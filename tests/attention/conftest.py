import pytest


@pytest.fixture
def kernel(request, monkeypatch):
    """Runs attention on "cpu", or on CUDA with the named kernel wherever that one applies."""
    if request.param != "cpu":
        request.getfixturevalue("cuda")
        monkeypatch.setenv("MEGAC_CUDA_ATTENTION", request.param)
    return request.param

import pytest


@pytest.fixture
def kernel(request, monkeypatch):
    """Runs attention on "cpu", or on CUDA with the named kernel wherever that one applies."""
    if request.param != "cpu":
        request.getfixturevalue("cuda")
        monkeypatch.setenv("MEGAC_CUDA_ATTENTION", request.param)
    return request.param


@pytest.fixture(autouse=True)
def _no_fallback(capfd):
    """A Hopper kernel that fails its self-check is replaced by mma.sync, which would then pass its tests for it."""
    yield
    assert "disagrees" not in capfd.readouterr().err

import pytest

import megac

pytest.importorskip("waitress", reason="serving needs the [serve] extra")

from support.serving import in_process, recorded_model


@pytest.fixture(scope="module")
def server():
    megac.set_device("cpu")
    with in_process(recorded_model()) as client:
        yield client


@pytest.fixture
def saved(tmp_path):
    model = recorded_model()
    megac.checkpoint.save(tmp_path / "tiny", 1, model, tokenizer=model.tokenizer)
    return tmp_path / "tiny"

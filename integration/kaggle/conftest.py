import os
from pathlib import Path

import pytest

from integration.kaggle.offline import sitecustomize


@pytest.fixture(scope="session", autouse=True)
def refused_calls_log(tmp_path_factory):
    """Some of Kaggle's games load libraries that call home. No process of these tests can."""
    log = tmp_path_factory.mktemp("network") / "refused"
    log.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("REFUSED_CALLS_LOG", str(log))
        patch.setenv("PYTHONPATH", str(Path(sitecustomize.__file__).parent), prepend=os.pathsep)
        sitecustomize.install(patch.setattr)
        yield log


@pytest.fixture(autouse=True)
def no_call_was_tried(refused_calls_log):
    yield
    refused = refused_calls_log.read_text()
    refused_calls_log.write_text("")
    assert not refused

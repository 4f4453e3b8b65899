import pytest


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    """MuJoCo writes its warnings to a file in the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["0", "1"], ids=["native", "twin"])
def with_and_without_c(request, monkeypatch):
    """Engines choose when a pool is made."""
    monkeypatch.setenv("STEPWELL_PURE_PYTHON", request.param)

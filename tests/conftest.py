"""Settings for every test. They are environment variables, so that subprocesses get them too."""

import os
import shutil
import tempfile

import hypothesis
import pytest

os.environ.setdefault("JAX_NUMPY_RANK_PROMOTION", "raise")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[hypothesis.HealthCheck.too_slow, hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """One compilation cache for all workers: an empty one, unless STEEPEST_TEST_CACHE names a folder to keep."""
    if hasattr(config, "workerinput"):
        return
    cache = os.environ.get("STEEPEST_TEST_CACHE")
    if not cache:
        cache = tempfile.mkdtemp(prefix="steepest-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    os.environ["XDG_CACHE_HOME"] = cache


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path

import hashlib
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

SOURCE = Path(__file__).resolve().parents[1] / "src"
SHARED = Path(__file__).resolve().parents[2] / "shared"

# Kernels run with bounds checks. Their cache is keyed by all of their source, since Numba's own key misses a
# change to a helper in another file.
kernels = b"".join(
    path.read_bytes()
    for path in sorted(SOURCE.rglob("*.py"))
    if b"numba" in (text := path.read_bytes()) or b"core.jit" in text
)
os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ["NUMBA_CACHE_DIR"] = str(
    Path(tempfile.gettempdir(), f"feedline-tests-{os.getuid()}-{hashlib.sha256(kernels).hexdigest()[:16]}")
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _own_index_cache(tmp_path_factory):
    os.environ["FEEDLINE_CACHE_DIR"] = str(tmp_path_factory.mktemp("indexes"))


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    from feedline.engine import launcher

    for name in ("LOCAL_WORLD_SIZE", *launcher.BINDING_LAUNCHERS, *sum(launcher.RANK_VARIABLES, ())):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip(f"needs the reference data in {SHARED}")
    return SHARED

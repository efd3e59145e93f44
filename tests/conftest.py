import gc
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import jax
import jaxtyping
import pytest
from hypothesis import settings

from tests.support import shape_checker

# The label readers are excluded: they have no array annotations, and wrapping their many small calls is slow.
SHAPE_CHECKED_MODULES = [
    "detector", "evaluation", "export", "inference", "models", "ops", "reports", "training", "weights", "data.batches",
    "data.color", "data.coordinates", "data.duplicates", "data.frame_sequences", "data.holdout", "data.images",
    "data.statistics",
]  # fmt: skip
jaxtyping.install_import_hook(
    [f"yolo_jax.{name}" for name in SHAPE_CHECKED_MODULES], f"{shape_checker.__name__}.check_shapes"
)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# The tests' programs are small, and take far longer to optimize than to run.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes --xla_cpu_parallel_codegen_split_count=1"
)
jax.config.update("jax_traceback_in_locations_limit", 0)  # Speeds up lowering. Python's tracebacks are unaffected.
gc.set_threshold(100_000)  # As in the commands.
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")

# In descending order of run time. They are scheduled first, so that the workers finish together.
SLOWEST_FILES = [
    "test_recipes.py", "test_released_checkpoints.py", "test_docs.py", "test_stages.py", "test_subprocesses.py",
    "test_tiles.py", "test_sharding.py", "test_run_directory.py", "test_checkpoints.py", "test_feature_cache.py",
    "test_main_command.py", "test_onnx.py", "test_bundled_models.py", "test_learning.py", "test_config_overrides.py",
    "test_evaluate.py", "test_prepare.py", "test_darknet.py", "test_step.py",
]  # fmt: skip


def pytest_configure(config):
    """Creates the caches that the workers and the tests' subprocesses share. They last for one session."""
    if hasattr(config, "workerinput"):  # An xdist worker inherits the controller's environment.
        return
    cache_directory = tempfile.TemporaryDirectory(prefix="yolo_jax_tests_", ignore_cleanup_errors=True)
    config.add_cleanup(cache_directory.cleanup)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(cache_directory.name, "compiled"))
    if sys.dont_write_bytecode and not Path(importlib.util.cache_from_source(jax.__file__)).exists():
        # Every process would otherwise spend seconds compiling the dependencies' source files.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(cache_directory.name, "bytecode"))


def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


def skip_outside_ci(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def shared():
    """The directory beside the checkout with samples of VOC and BCCD, and reference detections."""
    directory = Path(__file__).parents[2] / "shared"
    if not (directory / "reference").is_dir():
        skip_outside_ci(f"{directory} does not contain the test datasets")
    return directory


@pytest.fixture(scope="session")
def voc_sample(shared):
    return shared / "data" / "voc2007_sample"


@pytest.fixture(scope="session", autouse=True)
def _isolate_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
        patch.setenv("JAX_PLATFORMS", "cpu")
        jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)  # As in the commands.
        yield


@pytest.fixture(scope="module", autouse=True)
def _clear_jax_caches():
    """Compiled programs hold memory, and thousands of the 65,530 memory maps that Linux allows a process."""
    yield
    jax.clear_caches()


@pytest.fixture
def one_device(monkeypatch):
    from yolo_jax.runtime import devices

    mesh = devices.create_batch_mesh(jax.devices()[:1])
    monkeypatch.setattr(devices, "create_batch_mesh", lambda *_: mesh)


@pytest.fixture
def shallow_trunks(monkeypatch):
    from tests.support.models import patch_shallow_trunks

    patch_shallow_trunks(monkeypatch)


@pytest.fixture
def unchecked_shapes():
    """Disables the annotation checks, for tests of the library's own shape errors."""
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", False)


@pytest.fixture(scope="session")
def darknet():
    """The directory of Darknet's reference outputs."""
    return Path(__file__).with_name("reference")


@pytest.fixture(scope="session")
def dinov2_file():
    from yolo_jax.weights.hub import HubDownloadError, fetch_trunk_file

    try:
        return fetch_trunk_file("dinov2_small")
    except HubDownloadError as error:
        skip_outside_ci(str(error))


@pytest.fixture(scope="session")
def detector():
    from tests.support.factories import create_tiny_detector

    return create_tiny_detector()


@pytest.fixture(scope="session")
def model_file(detector, tmp_path_factory):
    from yolo_jax import save

    path = tmp_path_factory.mktemp("model") / "tiny.safetensors"
    save(detector, path)
    return path


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small synthetic dataset in VOC layout, with train and val splits."""
    from tests.support.factories import create_synthetic_splits, write_voc

    return write_voc(tmp_path_factory.mktemp("scenes"), create_synthetic_splits(train=16, val=7))

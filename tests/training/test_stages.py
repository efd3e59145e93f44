"""The three stages of configs/voc.py, with a small trunk and a small teacher.

The config and the dataset are those of the released runs in run/test_released_checkpoints.py, so that the one-device
steps are found in the compilation cache.
"""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.training_process import read_run_result
from tests.support.training_setup import SMALL_VOC_OVERRIDES, create_small_teacher, create_task
from yolo_jax.data.audit import audit_and_report
from yolo_jax.data.batches import stack_examples
from yolo_jax.data.sources import read_dataset_index
from yolo_jax.models.network import flatten_variables
from yolo_jax.runtime import devices
from yolo_jax.training import loop
from yolo_jax.training.config import load_config
from yolo_jax.training.run.checkpoints import CheckpointStore
from yolo_jax.training.run.metrics import read_log
from yolo_jax.training.step import create_train_state, make_train_step, shard_train_state
from yolo_jax.training.tasks import distillation

OVERRIDES = SMALL_VOC_OVERRIDES | {"network.head": "dense_tied", "network.head_width": 0.01}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format_1.zip", root)
    return root / "data"


@pytest.fixture(scope="module", autouse=True)
def _use_small_teacher():
    teacher = create_small_teacher()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distillation, "load_teacher", lambda options: teacher)
        yield


def test_resume_is_bitwise_identical_from_every_step(data_directory, tmp_path, monkeypatch, caplog, one_device):
    """Steps 1, 3 and 5 are inside the three stages, and steps 2 and 4 are their boundaries."""
    caplog.set_level("INFO", "yolo_jax")
    config = load_config("voc", OVERRIDES | {"data": str(data_directory)})
    save_checkpoint, train_steps = CheckpointStore.save, {}

    def save_and_copy(store, state, loop_state):
        save_checkpoint(store, state, loop_state)
        shutil.copytree(tmp_path / "run/checkpoints", tmp_path / f"{loop_state.step}/checkpoints")

    def reuse_train_step(task, stage, mesh):
        """All six runs have the same config, so each stage is traced once."""
        return train_steps.setdefault(stage, make_train_step(task, stage, mesh))

    monkeypatch.setattr(loop, "make_train_step", reuse_train_step)
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointStore, "save", save_and_copy)
        detector = yj.train(config, tmp_path / "run")
    assert detector.network.head.kind == "dense"
    logged_terms = [("imitation" in row, "centre" in row) for row in read_log(tmp_path / "run/log.jsonl")]
    assert logged_terms == [(True, False), (True, True), (True, True), (True, True)]

    for step in range(1, 6):
        for name in ("config.json", "log.jsonl"):
            shutil.copy(tmp_path / "run" / name, tmp_path / str(step))
        yj.train(config, tmp_path / str(step))
        assert f"resumed from step {step}" in caplog.text
        assert read_run_result(tmp_path / str(step)) == read_run_result(tmp_path / "run")


@pytest.fixture(scope="module")
def task_and_variables(data_directory):
    split = audit_and_report(read_dataset_index(str(data_directory)).split("train"))
    task = create_task(load_config("voc", OVERRIDES), split)
    variables = jax.device_get(task.initialize_variables())
    # A probe of zeros would give the trunk no gradient.
    generator = np.random.default_rng(0)
    probes = variables["params"]["probe"]
    variables["params"]["probe"] = jax.tree.map(lambda x: np.float32(generator.normal(0, 0.1, x.shape)), probes)
    task.precompute(variables)
    return task, variables


def create_step_and_arguments(task, variables, stage, device_count):
    dataset = task.load_examples(stage)
    batch = stack_examples([dataset[index] for index in range(task.config.batch_size)])
    mesh = devices.create_batch_mesh(jax.devices()[:device_count])
    state = shard_train_state(jax.device_get(create_train_state(task, stage, variables)), mesh)
    batch = jax.device_put(batch, devices.get_batch_sharding(mesh))
    return make_train_step(task, stage, mesh), (state, None, batch, np.int32(stage.first_step))


def test_muon_step_on_four_devices_matches_one(task_and_variables):
    task, variables = task_and_variables

    def run_crops_step(device_count):
        train_step, arguments = create_step_and_arguments(task, variables, task.stages[1], device_count)
        return jax.device_get(train_step(*arguments))

    actual_state, actual_metrics = run_crops_step(4)
    expected_state, expected_metrics = run_crops_step(1)
    assert jax.tree.map(float, actual_metrics) == pytest.approx(jax.tree.map(float, expected_metrics), rel=1e-3)
    initial_arrays = flatten_variables(variables)
    for path, expected in expected_state.params.items():
        if path.endswith("kernel"):
            update_norm = np.linalg.norm(expected - initial_arrays[path])
            assert np.linalg.norm(actual_state.params[path] - expected) < 0.02 * update_norm
    assert "params/trunk/conv1/kernel" in expected_state.frozen_params


@pytest.mark.parametrize("stage_index", range(3))
def test_stage_lowers_for_cuda_and_tpu(task_and_variables, stage_index):
    task, variables = task_and_variables
    train_step, arguments = create_step_and_arguments(task, variables, task.stages[stage_index], 4)
    traced = train_step.trace(*arguments)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.convolution" in text
        assert "callback" not in text
        assert "f64" not in text


def test_random_start_builds_task_without_teacher(task_and_variables):
    task, _ = task_and_variables
    overrides = {name: value for name, value in OVERRIDES.items() if not name.startswith("distil.")}
    config = load_config("voc", overrides | {"stages.imitate.steps": 0, "start": "random"})
    assert set(create_task(config, task.data.train_split).get_variable_shapes()["params"]) == {"trunk", "head"}

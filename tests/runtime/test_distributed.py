"""Cluster detection. `jax.distributed.initialize` is always a mock, so nothing here uses the network."""

import os
from unittest import mock

import jax
import pytest
import requests

import yolo_jax as yj
from yolo_jax.runtime import devices, distributed

SLURM = {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
SECOND_TASK = SLURM | {"SLURM_NTASKS": "4", "SLURM_LOCALID": "1"}
TPU = {"JAX_PLATFORMS": "tpu"}
SINGLE_PROCESS = "single process"


@pytest.fixture(autouse=True)
def initialize(monkeypatch):
    monkeypatch.setattr(devices, "has_tpu", lambda: os.environ.get("JAX_PLATFORMS") == "tpu")
    with mock.patch.object(jax.distributed, "initialize") as initialize:
        yield initialize


@pytest.mark.parametrize(
    ("environment", "expected_device_ids"),
    [
        ({}, SINGLE_PROCESS),
        ({"SLURM_NTASKS": "8"}, SINGLE_PROCESS),  # An sbatch script that does not use srun.
        (TPU, None),
        (TPU | {"TPU_PROCESS_ADDRESSES": "local", "TPU_SKIP_MDS_QUERY": "1"}, SINGLE_PROCESS),  # Kaggle.
        (TPU | {"TPU_WORKER_HOSTNAMES": "localhost"}, SINGLE_PROCESS),
        (TPU | {"TPU_WORKER_HOSTNAMES": "a,b"}, None),
        (TPU | {"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, None),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [0, 1, 2, 3]),
        (SECOND_TASK | {"CUDA_VISIBLE_DEVICES": "3"}, [0]),
        (SECOND_TASK | {"CUDA_VISIBLE_DEVICES": "0,1"}, [1]),
        (SECOND_TASK | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [2, 3]),
        (SECOND_TASK | {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "a100:2"}, [0, 1]),
        (SECOND_TASK | {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:a100=2"}, [0, 1]),
        (SECOND_TASK | {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_PER_TASK": "2"}, [2, 3]),  # No GPU binding.
    ],
)
def test_initialize_distributed_detects_cluster_and_local_gpus(environment, expected_device_ids, initialize):
    with mock.patch.dict(os.environ, environment):
        distributed.initialize_distributed()
    device_ids = initialize.call_args.kwargs["local_device_ids"] if initialize.called else SINGLE_PROCESS
    assert device_ids == expected_device_ids


@pytest.mark.parametrize("error_type", [requests.ConnectionError, requests.Timeout])
def test_tpu_without_metadata_server_is_single_host(error_type, initialize, caplog):
    caplog.set_level("INFO", "yolo_jax")
    initialize.side_effect = error_type("no metadata server")
    with mock.patch.dict(os.environ, TPU):
        distributed.initialize_distributed()
    assert "single-host run" in caplog.text


def test_multi_host_tpu_without_metadata_server_is_rejected(initialize):
    initialize.side_effect = requests.ConnectionError("no metadata server")
    environment = TPU | {"TPU_WORKER_HOSTNAMES": "a,b"}
    with mock.patch.dict(os.environ, environment), pytest.raises(yj.UserError, match="TPU_SKIP_MDS_QUERY=1"):
        distributed.initialize_distributed()


@pytest.mark.parametrize("shared_cache", ["", "/shared"])
def test_multi_process_run_disables_compilation_cache_unless_shared(shared_cache, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", shared_cache)
    monkeypatch.setattr(distributed, "get_process_count", lambda: 2)
    monkeypatch.setattr(distributed, "barrier", lambda: None)
    with mock.patch.object(jax.config, "update") as update:
        distributed.initialize_distributed("127.0.0.1:1", 2, 0)
    is_disabled = mock.call("jax_compilation_cache_dir", None) in update.call_args_list
    assert is_disabled == (not shared_cache)

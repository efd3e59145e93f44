import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

import yolo_jax as yj
from tests.support.factories import write_file
from yolo_jax.weights import hub


def test_load_hub_trunk_reports_every_mismatch(dinov2_file, tmp_path):
    arrays = safetensors.numpy.load_file(dinov2_file) | {"unknown": np.zeros(1), "layernorm.bias": np.zeros(3)}
    del arrays["encoder.layer.11.mlp.fc2.weight"]
    safetensors.numpy.save_file(arrays, tmp_path / "local.safetensors")
    message = r"(?s)missing: encoder.layer.11.*extra: unknown.*wrong shape: layernorm.bias"
    with pytest.raises(yj.UserError, match=message):
        hub.load_hub_trunk("dinov2_small", tmp_path / "local.safetensors")


def test_offline_error_names_url_and_cache_path(monkeypatch, tmp_path):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setenv("YOLO_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    with pytest.raises(yj.UserError, match=r"facebook/dinov2-small/resolve/ed25f3a3\w+/model.safetensors") as error:
        yj.load()
    assert str(tmp_path / "hub" / "dinov2_small.safetensors") in str(error.value)


def test_fetch_trunk_file_rejects_wrong_hash(monkeypatch, tmp_path):
    monkeypatch.setenv("YOLO_JAX_CACHE", str(tmp_path))
    write_file(tmp_path / "hub" / "dinov2_small.safetensors", b"something else")
    with pytest.raises(yj.UserError, match="SHA-256"):
        hub.fetch_trunk_file("dinov2_small")


@pytest.mark.parametrize("served_revision", [hub.get_hub_file("dinov2_small").revision, "main"])
def test_fetch_trunk_file_replaces_corrupt_cached_copy(served_revision, dinov2_file, monkeypatch, tmp_path):
    corrupt_copy = write_file(tmp_path / "corrupt", "a later commit, or a corrupt download")

    def download(repository, name, revision, force_download):
        if served_revision == "main" and revision != "main":
            raise FileNotFoundError
        return dinov2_file if force_download and revision == served_revision else corrupt_copy

    monkeypatch.setenv("YOLO_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: str(corrupt_copy))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert hub.fetch_trunk_file("dinov2_small") == dinov2_file

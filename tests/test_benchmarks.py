"""The parts of benchmarks/ that need no PyTorch and no timing."""

import importlib
import sys

import jax
import numpy as np
import pytest

import yolo_jax as yj
from benchmarks.__main__ import PAGE_PATH, SECTIONS, replace_table
from benchmarks.train_step import TrainingCase, create_train_step_workload
from benchmarks.workloads import create_benchmark_model, create_random_images, create_random_objects


@pytest.mark.parametrize("section_name", SECTIONS)
def test_replace_table_changes_only_its_section(section_name):
    page = PAGE_PATH.read_text(encoding="utf-8")
    start = page.index(f"<!-- {section_name} -->\n") + len(f"<!-- {section_name} -->\n")
    end = page.index(f"\n<!-- /{section_name} -->")
    assert replace_table(page, section_name, "new table") == f"{page[:start]}new table{page[end:]}"


@pytest.mark.parametrize("section_name", SECTIONS)
def test_section_imports_without_torch(section_name, monkeypatch):
    """PyTorch at module level would add to the peak memory that is reported for yolo_jax."""
    monkeypatch.setitem(sys.modules, "torch", None)
    section = importlib.import_module(f"benchmarks.cpu.{section_name}")
    assert callable(section.generate_rows)
    assert section.PACKAGES


def test_train_step_workload_computes_paper_loss_on_unaugmented_batch():
    """The comparison with PyTorch's first loss depends on this."""
    detector = create_benchmark_model("Tiny")

    @jax.jit
    def compute_loss(variables, images, objects):
        output, _ = detector.network.apply(variables, images / 127.5 - 1, train=True, mutable=["batch_stats"])
        return yj.yolo_loss(output, objects, detector.grid).total.mean()

    expected = compute_loss(detector.variables, create_random_images(2, detector.input_size), create_random_objects(2))
    np.testing.assert_allclose(create_train_step_workload(TrainingCase("Tiny", 2))(), expected, rtol=1e-3)

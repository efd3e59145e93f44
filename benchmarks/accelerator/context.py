"""Defines `AcceleratorContext`, which is passed to every accelerator benchmark section."""

from benchmarks.cpu.context import Context
from benchmarks.train_step import TrainingCase


class AcceleratorContext(Context):
    """Adds the workload and the device. A dry run uses the CPU."""

    @property
    def training_case(self) -> TrainingCase:
        """The model, batch size and dtype that are timed."""
        if self.dry_run:
            return TrainingCase("Tiny", 4, "bfloat16")
        return TrainingCase("YOLOv1 with batch norm", 64, "bfloat16")

    @property
    def torch_device(self) -> str:
        return "cpu" if self.dry_run else "cuda"

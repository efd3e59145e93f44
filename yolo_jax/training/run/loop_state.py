"""The part of a run's state that is on the host, and not on the devices."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

# The key under which a checkpoint stores each field.
STORED_KEYS = {
    "step": "step",
    "metric_sums": "sums",
    "summed_steps": "summed",
    "learning_rate": "learning_rate",
    "skipped_steps": "skipped",
    "consecutive_skipped_steps": "skipped_in_a_row",
    "best_score": "best",
    "best_margin": "best_margin",
    "initial_score": "initial",
    "thresholds": "settings",
}


@dataclasses.dataclass
class LoopState:
    """The training loop's counters, which are saved with each checkpoint.

    Attributes:
      step: The number of completed steps.
      metric_sums: The sum of each loss term over the finite steps since the last log row.
      summed_steps: The number of steps in `metric_sums`.
      learning_rate: The learning rate of the latest step.
      skipped_steps: The number of steps that were skipped because they were not finite.
      consecutive_skipped_steps: The number of those since the last finite step.
      best_score: The best validation score so far, if the run saves its best model.
      best_margin: The `EvalResult.margin` of that score.
      initial_score: The validation score before the first step, if it was evaluated.
      thresholds: The saved model's thresholds, chosen on held-out data.
    """

    step: int = 0
    metric_sums: dict[str, float] = dataclasses.field(default_factory=dict)
    summed_steps: int = 0
    learning_rate: float = 0.0
    skipped_steps: int = 0
    consecutive_skipped_steps: int = 0
    best_score: float | None = None
    best_margin: float = 0.0
    initial_score: float | None = None
    thresholds: dict[str, float] = dataclasses.field(default_factory=dict)

    def add_step_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Accumulates one step's scalars: "finite", the loss terms, and optionally "learning_rate"."""
        terms = {name: float(value) for name, value in metrics.items()}
        self.learning_rate = terms.pop("learning_rate", self.learning_rate)
        if terms.pop("finite"):
            self.metric_sums = {name: self.metric_sums.get(name, 0.0) + value for name, value in terms.items()}
            self.summed_steps += 1
            self.consecutive_skipped_steps = 0
        else:
            self.skipped_steps += 1
            self.consecutive_skipped_steps += 1

    def pop_mean_metrics(self) -> dict[str, float]:
        """Returns the mean of each loss term since the previous call, and resets the sums."""
        means = {name: total / self.summed_steps for name, total in self.metric_sums.items()}
        self.metric_sums = {}
        self.summed_steps = 0
        return means

    def to_record(self) -> dict[str, Any]:
        """Returns the fields under their stored keys."""
        return {STORED_KEYS[name]: value for name, value in dataclasses.asdict(self).items()}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Inverts `to_record`. A field that an older release did not store gets its default."""
        return cls(**{name: record[key] for name, key in STORED_KEYS.items() if key in record})

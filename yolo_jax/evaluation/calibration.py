"""Estimates how often a detector agrees with the labels, by class and score."""

import numpy as np
from jaxtyping import Bool, Float, Integer

SCORE_RANGE = (0.001, 0.999)  # Keeps the logits finite.
SHARED_PENALTY = 1.0  # The L2 penalties. They decide the result if there are few cases.
CLASS_PENALTY = 2.0


def fit_agreement_odds(
    agrees: Bool[np.ndarray, " cases"],
    is_observed: Bool[np.ndarray, " cases"],
    labels: Integer[np.ndarray, " cases"],
    scores: Float[np.ndarray, " cases"] | None = None,
) -> Float[np.ndarray, " cases"]:
    """Fits a logistic regression of `agrees` on the score's logit, with a bias for each class (Platt scaling).

    Args:
      agrees: the outcome of each case.
      is_observed: the cases to fit to.
      labels: the class of each case.
      scores: the score of each case's detection, if it has one.

    Returns:
      The fitted odds of agreement of every case.
    """
    from scipy import optimize, special  # Slow to import, and only a report needs it.

    logits = np.zeros(len(labels)) if scores is None else special.logit(scores.clip(*SCORE_RANGE))
    class_count = labels.max(initial=0) + 1
    penalties = np.array([SHARED_PENALTY] * 2 + [CLASS_PENALTY] * class_count)

    def compute_log_odds(parameters: np.ndarray) -> np.ndarray:
        bias, extra_slope, class_biases = parameters[0], parameters[1], parameters[2:]
        return np.asarray(bias + (1 + extra_slope) * logits + class_biases[labels])

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = compute_log_odds(parameters)
        loss = (np.logaddexp(0, log_odds) - agrees * log_odds)[is_observed].sum()
        residuals = (special.expit(log_odds) - agrees) * is_observed
        shared_gradient = [residuals.sum(), (residuals * logits).sum()]
        gradient = np.concatenate([shared_gradient, np.bincount(labels, residuals, class_count)])
        return loss + penalties @ parameters**2 / 2, gradient + penalties * parameters

    result = optimize.minimize(compute_loss_and_gradient, np.zeros(len(penalties)), jac=True, method="L-BFGS-B")
    return np.asarray(np.exp(compute_log_odds(result.x)))

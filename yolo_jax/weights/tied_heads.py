"""Applies the conversions of models/tying.py to whole models."""

import dataclasses

from yolo_jax.detector import Detector
from yolo_jax.models import tying


def tie_head[ModelT](model: ModelT) -> ModelT:
    """Returns the equivalent "dense_tied" detector if `model` has exactly tied dense layers, and otherwise `model`."""
    if not isinstance(model, Detector):
        return model
    tied = tying.tie_dense_weights(model.network, model.variables)
    if tied is None:
        return model
    network, variables = tied
    return dataclasses.replace(model, network=network, variables=variables)


def untie_head[ModelT](model: ModelT) -> ModelT:
    """Returns the equivalent "dense" detector if `model` has a "dense_tied" head, and otherwise `model`."""
    if not isinstance(model, Detector) or model.network.head.kind != tying.TIED_HEAD:
        return model
    network, variables = tying.untie_dense_weights(model.network, model.variables)
    return dataclasses.replace(model, network=network, variables=variables)

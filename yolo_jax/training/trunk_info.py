"""What training needs to know about a trunk: read from its table if it is built in, and measured if it is custom."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from yolo_jax.errors import UserError
from yolo_jax.models import tying
from yolo_jax.models.network import STORED_COLLECTIONS, Trunk
from yolo_jax.models.trunks import TRUNKS


@dataclasses.dataclass(frozen=True)
class TrunkInfo:
    """A trunk's geometry and its stages (layer groups). A custom trunk counts as one stage.

    Attributes:
      module: a `Trunk`, or any Linen module that takes (x, train).
      reference_input_size: the input size at which a custom trunk's stride is measured.
    """

    module: nn.Module
    reference_input_size: int = 448

    @property
    def is_custom(self) -> bool:
        return not isinstance(self.module, Trunk)

    @functools.cached_property
    def stride(self) -> int:
        """The input pixels per feature position."""
        if isinstance(self.module, Trunk):
            return TRUNKS[self.module.kind].stride
        return max(1, round(self.reference_input_size / self.get_feature_shape(self.reference_input_size)[0]))

    @property
    def tied_cell_size(self) -> int:
        """The input pixels per grid cell with the tied head, which has one cell for every 2 x 2 features."""
        return tying.HEAD_STRIDE * self.stride

    @property
    def stage_count(self) -> int:
        return len(self.module.get_stages()) if isinstance(self.module, Trunk) else 1

    def list_frozen_prefixes(self, frozen_stage_count: int) -> list[str]:
        """Returns the path prefixes of the parameters in the first `frozen_stage_count` stages."""
        if not isinstance(self.module, Trunk):
            return ["params/trunk/"] if frozen_stage_count else []
        stages = self.module.get_stages()[:frozen_stage_count]
        return [f"params/trunk/{name}/" for stage in stages for name, _ in stage]

    def get_feature_shape(self, input_size: int) -> tuple[int, ...]:
        """Returns (H, W, C) of one image's features.

        Raises:
          UserError: if a custom trunk's output or variables are not what training supports.
        """
        if isinstance(self.module, Trunk):
            return self.module.get_feature_shape(input_size)
        name = type(self.module).__name__
        images = jax.ShapeDtypeStruct((1, input_size, input_size, 3), jnp.float32)
        features, variables = jax.eval_shape(
            lambda x: self.module.init_with_output(jax.random.key(0), x, False), images
        )
        if len(getattr(features, "shape", ())) != 4:
            raise UserError(f"trunk={name} must return one array [N, H, W, C], but returned {features}.")
        other_collections = sorted(variables.keys() - set(STORED_COLLECTIONS))
        if other_collections:
            raise UserError(f"trunk={name} may have only params and batch_stats, but has {other_collections}.")
        return tuple(features.shape[1:])

"""Upper bounds on input sizes. Each is far above what real data needs."""

from yolo_jax.errors import UserError

MAX_IMAGE_PIXELS = 250_000_000  # The largest phone cameras have 200 million.
MAX_IMAGE_BYTES = 1 << 30
MAX_LABEL_BYTES = 16 << 20  # One image's label file, a class list or data.yaml.
MAX_INDEX_BYTES = 1 << 30  # A file for a whole split: COCO JSON (470 MB for COCO 2017), an image list or detections.
MAX_HEADER_BYTES = 4 << 20  # A model file's JSON header.
MAX_NESTING_DEPTH = 32  # Directories, XML elements and YAML collections.
MAX_OBJECTS_PER_IMAGE = 5_000
MAX_TILES_PER_IMAGE = 1024  # For --tiles.
MAX_MODEL_TILES_PER_IMAGE = 65_536  # For the tiling that a model stores.
MAX_TILE_SIZE = 16_384
MAX_CLASSES = 10_000
MAX_GRID_SIZE = 128  # S, the number of cells along each side.
MAX_GRID_BOXES = 32  # B, the number of box predictors per cell.
MAX_GRID_SCORES = 50_000_000  # S x S x B x C, where C is the number of classes.
MAX_INPUT_SIZE = 4096
MAX_TRANSFORMER_INPUT_SIZE = 1400  # Attention memory grows with the fourth power of the input size.
MAX_WIDTH_MULTIPLIER = 8  # The multiplier on an architecture's channel counts.


def validate_limit(limit: int, amount: int, description: str) -> None:
    """Checks a size against its upper bound.

    Args:
      limit: The largest accepted value.
      amount: The actual value.
      description: The subject of the error message, such as "a.xml: the number of objects".

    Raises:
      UserError: If `amount` exceeds `limit`.
    """
    if amount > limit:
        raise UserError(f"{description} is {amount:,}, over the limit of {limit:,}.")

"""The paper's network and all heads, as lists of layers. A network is a trunk (see trunks.py) and a head.

The paper's network (its figure 3) is PAPER followed by DENSE: 24 convolutions and 2 fully connected layers.
Model files refer to architectures by name, so a released one must not change; add a new one instead.
"""

import flax.linen as nn

from yolo_jax.models.context import Context, Dilated, ResizeToGrid, SubpixelConv
from yolo_jax.models.layers import LINEAR, Conv, Dense, Dropout, LocallyConnected, Output, Pool

Layers = list[nn.Module]

# Conv(kernel size, filters) includes a bias or batch norm, and a leaky ReLU.
# The comments give the output resolution for a 448 x 448 input.
PAPER: list[Layers] = [
    [Conv(7, 64, stride=2), Pool()],  # 112
    [Conv(3, 192), Pool()],  # 56
    [Conv(1, 128), Conv(3, 256), Conv(1, 256), Conv(3, 512), Pool()],  # 28
    [*[Conv(1, 256), Conv(3, 512)] * 4, Conv(1, 512), Conv(3, 1024), Pool()],  # 14
    [*[Conv(1, 512), Conv(3, 1024)] * 2],  # 14
]
DETECTION_CONVS: Layers = [Conv(3, 1024), Conv(3, 1024, stride=2), Conv(3, 1024), Conv(3, 1024)]  # 7
HIDDEN_UNITS = 4096
DENSE: Layers = [*DETECTION_CONVS, Dense(HIDDEN_UNITS), Dropout(), Output()]


def _build_grid_layers(filters: int) -> Layers:
    return [ResizeToGrid(), Context(filters, dilations=(1, 2, 4, 1)), *[Dilated(filters)] * 2, Output(per_cell=True)]


HEADS: dict[str, Layers] = {
    "dense": DENSE,
    # DENSE with its weights tied across cells. It is used in training and by `prepare`; see tying.py.
    "dense_tied": [*DETECTION_CONVS, Dense(HIDDEN_UNITS, per_cell=True), Dropout(), Output(shared_box=True)],
    # The heads of Darknet's yolo-small, Fast YOLO, yolov1-tiny and yolov1 (v1.1).
    "dense_small": [*DETECTION_CONVS, Dense(512), Dense(4096), Dropout(), Output()],
    "dense_fast": [*[Conv(3, 1024)] * 3, Dense(256, negative_slope=LINEAR), Dense(4096), Dropout(), Output()],
    "dense_tiny": [Conv(3, 1024), Conv(3, 256), Output()],
    "local": [*DETECTION_CONVS, LocallyConnected(3, 256), Dropout(), Output()],
    # Convolutional heads, for any input size and grid. "conv_fine" upsamples the features by 2, for small inputs.
    "conv": [Dropout(channelwise=True), Conv(1, 192, batch_norm=True), *_build_grid_layers(192)],
    "conv_fine": [Dropout(channelwise=True), SubpixelConv(96), *_build_grid_layers(96)],
}
# For each convolutional head, the default number of grid cells per feature map position, along each axis.
CELLS_PER_FEATURE = {"conv": 1, "conv_fine": 2}

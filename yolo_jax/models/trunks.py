"""The built-in trunks (backbones). Model files refer to them by name, so a released one must not change."""

import dataclasses
from typing import NamedTuple

from yolo_jax import limits
from yolo_jax.models.architectures import PAPER, Layers
from yolo_jax.models.layers import RELU, Conv, Pool
from yolo_jax.models.residual import Residual
from yolo_jax.models.transformer import PATCH_SIZE, Block, PatchEmbedding, Readout
from yolo_jax.ops.preprocessing import Preprocessing

IMAGENET = Preprocessing("antialiased", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class HubFile(NamedTuple):
    """A file of pretrained weights on the Hugging Face Hub.

    Attributes:
      repository, revision, sha256: the repository, its pinned commit, and the file's checksum.
      naming: selects the function in `weights/hub.py` that maps array paths to the file's tensor names.
      batch_norm: the value of `Trunk.batch_norm` for these weights.
      preprocessing: the preprocessing that they were trained with.
    """

    repository: str
    revision: str
    sha256: str
    naming: str
    batch_norm: bool = False
    preprocessing: Preprocessing = IMAGENET


@dataclasses.dataclass(frozen=True)
class TrunkSpec:
    """The architecture and the properties of a trunk.

    Attributes:
      stages: the layers, grouped into trunk stages: the units that `config.freeze` counts. They are unrelated to the
        training stages of `config.stages`.
      stride: the number of input pixels per feature position.
      hub: the pretrained weights, if any.
      input_multiple, max_input_size: the constraints on `input_size`.
      is_convolutional: False for a transformer.
      extends: the name of a trunk with the same weights, whose features are the last channels of this one's.
    """

    stages: list[Layers]
    stride: int
    hub: HubFile | None = None
    input_multiple: int = 1
    max_input_size: int = limits.MAX_INPUT_SIZE
    is_convolutional: bool = True
    extends: str | None = None


def _build_vgg_stages(*stage_specs: tuple[int, int]) -> list[Layers]:
    return [
        [*[Conv(3, filters, negative_slope=RELU, batch_norm=False)] * conv_count, Pool()]
        for conv_count, filters in stage_specs
    ]


def _build_resnet_stages(*depths: int, bottleneck: bool = False) -> list[Layers]:
    stages: list[Layers] = [[Conv(7, 64, stride=2, negative_slope=RELU, batch_norm=True), Pool(3)]]
    for depth, filters, stride in zip(depths, (64, 128, 256, 512), (1, 2, 2, 2), strict=True):
        stages.append([Residual(filters, stride, bottleneck), *[Residual(filters, 1, bottleneck)] * (depth - 1)])
    return stages


def _build_dinov2_spec(output_blocks: tuple[int, ...], extends: str | None = None) -> TrunkSpec:
    """Returns DINOv2-S with the features of `output_blocks`, which are numbered from 1."""
    blocks: Layers = [Block(is_output=number in output_blocks) for number in range(1, 13)]
    return TrunkSpec(
        stages=[[PatchEmbedding(384), *blocks[:3]], blocks[3:6], blocks[6:9], [*blocks[9:], Readout()]],
        stride=PATCH_SIZE,
        hub=DINOV2,
        input_multiple=PATCH_SIZE,
        max_input_size=limits.MAX_TRANSFORMER_INPUT_SIZE,
        is_convolutional=False,
        extends=extends,
    )


VGG16 = HubFile(
    "timm/vgg16.tv_in1k",
    "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
    naming="vgg",
)
RESNET18 = HubFile(
    "timm/resnet18.a1_in1k",
    "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    naming="resnet",
    batch_norm=True,
)
RESNET34 = HubFile(
    "timm/resnet34.a1_in1k",
    "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    "829a220f9529d2b1ffdc8719d3273463001e0daf411eaf1916865d9db62c0ed2",
    naming="resnet",
    batch_norm=True,
)
RESNET50 = HubFile(
    "timm/resnet50.a1_in1k",
    "767268603ca0cb0bfe326fa87277f19c419566ef",
    "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    naming="resnet",
    batch_norm=True,
)
DINOV2 = HubFile(
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    naming="dinov2",
)

TRUNKS: dict[str, TrunkSpec] = {
    "paper": TrunkSpec(PAPER, stride=32),
    "fast": TrunkSpec([[Conv(3, filters), Pool()] for filters in (16, 32, 64, 128, 256, 512)], stride=64),
    "demo": TrunkSpec(
        [[Conv(3, 16, stride=2)], [Conv(3, 32), Pool()], [Conv(3, 64), Pool()], [Conv(3, 128), Pool()]], stride=16
    ),
    "vgg16": TrunkSpec(_build_vgg_stages((2, 64), (2, 128), (3, 256), (3, 512), (3, 512)), stride=32, hub=VGG16),
    "resnet18": TrunkSpec(_build_resnet_stages(2, 2, 2, 2), stride=32, hub=RESNET18),
    "resnet34": TrunkSpec(_build_resnet_stages(3, 4, 6, 3), stride=32, hub=RESNET34),
    "resnet50": TrunkSpec(_build_resnet_stages(3, 4, 6, 3, bottleneck=True), stride=32, hub=RESNET50),
    "dinov2_small": _build_dinov2_spec(output_blocks=(9, 12)),
    "dinov2_small_fine": _build_dinov2_spec(output_blocks=(2, 4, 9, 12), extends="dinov2_small"),
}

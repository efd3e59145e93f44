"""Implements the paper's targets, loss, decoding and NMS in vectorized PyTorch, for two boxes per cell."""

import torch
import torchvision
from torch import Tensor
from torch.nn import functional

BOXES_PER_CELL = 2
LAMBDA_COORD = 5
LAMBDA_NOOBJ = 0.5


def compute_yolo_loss(output: Tensor, boxes: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
    """Returns the mean of `yj.yolo_loss(...).total` over the batch. The last three arguments are a `yj.Objects`."""
    grid_size = output.shape[1]
    predictors, class_values = _split_output(output)
    target_boxes, target_labels, is_occupied = _assign_targets(boxes, labels, valid, grid_size)
    target_min, target_max = target_boxes[..., None, :2], target_boxes[..., None, 2:]
    target_center = (target_min + target_max) / 2
    target_size = target_max - target_min
    cell_corners = _get_cell_corners(output)

    with torch.no_grad():
        center = (predictors[..., :2] + cell_corners) / grid_size
        size = predictors[..., 2:4] ** 2
        intersection_size = torch.minimum(center + size / 2, target_max) - torch.maximum(center - size / 2, target_min)
        intersection_area = intersection_size.clamp(min=0).prod(-1)
        iou = intersection_area / (size.prod(-1) + target_size.prod(-1) - intersection_area).clamp(min=1e-18)
        distance = ((center - target_center) ** 2 + (size - target_size) ** 2).sum(-1)
        best_index = torch.where((iou > 0).any(-1, keepdim=True), iou, -distance).argmax(-1, keepdim=True)
        is_responsible = (best_index == torch.arange(BOXES_PER_CELL, device=output.device)) & is_occupied[..., None]

    encoded_targets = torch.cat([target_center * grid_size - cell_corners, target_size.sqrt()], -1)
    box_error = ((predictors[..., :4] - encoded_targets) ** 2).sum(-1)
    confidence = predictors[..., 4]
    object_loss = LAMBDA_COORD * box_error + (confidence - iou) ** 2
    predictor_loss = torch.where(is_responsible, object_loss, LAMBDA_NOOBJ * confidence**2)
    one_hot_labels = target_labels[..., None] == torch.arange(class_values.shape[-1], device=output.device)
    class_loss = ((class_values - one_hot_labels.float()) ** 2).sum(-1) * is_occupied
    return (predictor_loss.sum() + class_loss.sum()) / len(output)


def compute_detections(
    output: Tensor, score_threshold: float, iou_threshold: float, max_detections: int
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Decodes `output` and applies NMS. Returns each image's (boxes, scores, labels), in descending score order."""
    predictors, class_values = _split_output(output)
    center = (predictors[..., :2] + _get_cell_corners(output)) / output.shape[1]
    size = predictors[..., 2:4] ** 2
    batch_boxes = torch.cat([center - size / 2, center + size / 2], -1).flatten(1, 3)
    batch_scores = (predictors[..., 4:] * class_values[..., None, :]).flatten(1, 3)

    detections = []
    for image_boxes, image_scores in zip(batch_boxes, batch_scores, strict=True):
        box_indices, labels = (image_scores > score_threshold).nonzero(as_tuple=True)
        boxes, scores = image_boxes[box_indices], image_scores[box_indices, labels]
        selected = torchvision.ops.batched_nms(boxes, scores, labels, iou_threshold)[:max_detections]
        detections.append((boxes[selected], scores[selected], labels[selected]))
    return detections


def _split_output(output: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the predictors [N, S, S, B, 5] and the class values [N, S, S, C]."""
    return output[..., : 5 * BOXES_PER_CELL].unflatten(-1, (BOXES_PER_CELL, 5)), output[..., 5 * BOXES_PER_CELL :]


def _get_cell_corners(output: Tensor) -> Tensor:
    """Returns each cell's (column, row), as [S, S, 1, 2]."""
    indices = torch.arange(output.shape[1], device=output.device)
    return torch.stack(torch.meshgrid(indices, indices, indexing="xy"), -1)[:, :, None]


def _assign_targets(boxes: Tensor, labels: Tensor, valid: Tensor, grid_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each cell's box, label and occupancy. The first valid object in a cell has priority."""
    batch_size, object_count = labels.shape
    sentinel_index = object_count  # Selects the row of zeros that is appended below.
    centers = (boxes[..., :2] + boxes[..., 2:]) / 2
    column, row = (centers * grid_size).long().clamp(0, grid_size - 1).unbind(-1)
    object_indices = torch.where(valid, torch.arange(object_count, device=boxes.device), sentinel_index)
    assigned = torch.full((batch_size, grid_size**2), sentinel_index, device=boxes.device)
    assigned = assigned.scatter_reduce(1, row * grid_size + column, object_indices, "amin")

    cell_boxes = functional.pad(boxes, (0, 0, 0, 1)).gather(1, assigned[..., None].expand(-1, -1, 4))
    cell_labels = functional.pad(labels, (0, 1)).gather(1, assigned)
    shape = (batch_size, grid_size, grid_size)
    return cell_boxes.view(*shape, 4), cell_labels.view(shape), (assigned != sentinel_index).view(shape)

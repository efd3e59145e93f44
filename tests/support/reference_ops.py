"""Reference implementations as plain Python loops, written from the paper and the VOC devkit's rules."""

import numpy as np


def compute_iou(a, b):
    width = min(a[2], b[2]) - max(a[0], b[0])
    height = min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0:
        return 0.0
    intersection = width * height
    return intersection / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection)


def assign_cells(boxes, valid, grid_size, radius):
    """Returns each cell's object index or -1: the first centered in it, else the smallest within `radius`."""

    def find_object_index(row, column):
        candidates = []
        for index in np.flatnonzero(valid):
            left, top, right, bottom = boxes[index] * grid_size
            x, y = (left + right) / 2, (top + bottom) / 2
            if [min(max(int(coordinate // 1), 0), grid_size - 1) for coordinate in (x, y)] == [column, row]:
                return index
            is_inside = left < column + 0.5 < right and top < row + 0.5 < bottom
            if radius and is_inside and np.hypot(column + 0.5 - x, row + 0.5 - y) <= radius:
                candidates.append(((right - left) * (bottom - top), index))
        return min(candidates, default=(0, -1))[1]

    return [[find_object_index(row, column) for column in range(grid_size)] for row in range(grid_size)]


def compute_loss(output, boxes, labels, valid, predictor_count, bug=None):
    """Returns one image's weighted loss. `bug` selects an error that is common in tutorial implementations."""
    grid_size = len(output)

    def to_xyxy(center_size):
        center = center_size[:2] * grid_size if bug == "center_in_cells_size_in_image" else center_size[:2]
        half_size = center_size[2:] if bug == "size_not_halved" else center_size[2:] / 2
        return [*(center - half_size), *(center + half_size)]

    object_by_cell = {}
    for box, label in zip(boxes[valid], labels[valid], strict=True):
        column, row = (min(int((box[i] + box[i + 2]) / 2 * grid_size), grid_size - 1) for i in (0, 1))
        object_by_cell.setdefault((row, column), (box, label))

    total = 0.0
    for row, column in np.ndindex(grid_size, grid_size):
        cell = output[row, column].astype(float)
        predictors = cell[: 5 * predictor_count].reshape(-1, 5)
        classes = cell[5 * predictor_count :]
        if (row, column) not in object_by_cell:
            total += 0.5 * (predictors[:, 4] ** 2).sum()
            if bug == "class_loss_in_empty_cells":
                total += (classes**2).sum()
            continue
        box, label = object_by_cell[row, column]
        target = np.array([(box[0] + box[2]) / 2, (box[1] + box[3]) / 2, box[2] - box[0], box[3] - box[1]], float)
        target_offset = target[:2] * grid_size - (column, row)
        predicted_boxes = [
            np.array([(x + column) / grid_size, (y + row) / grid_size, w * w, h * h]) for x, y, w, h, _ in predictors
        ]
        ious = [compute_iou(to_xyxy(predicted), to_xyxy(target)) for predicted in predicted_boxes]
        distances = [((predicted - target) ** 2).sum() for predicted in predicted_boxes]
        best_index = np.argmax(ious) if max(ious) > 0 else np.argmin(distances)
        responsible = predictors[best_index]
        sqrt_size = np.sqrt(np.abs(responsible[2:4])) if bug == "sqrt_of_prediction" else responsible[2:4]
        total += 5 * ((responsible[:2] - target_offset) ** 2).sum() + 5 * ((sqrt_size - np.sqrt(target[2:])) ** 2).sum()
        total += (responsible[4] - (1 if bug == "confidence_target_1" else ious[best_index])) ** 2
        if bug != "other_predictors_ignored":
            total += 0.5 * (np.delete(predictors[:, 4], best_index) ** 2).sum()
        total += ((classes - np.eye(len(classes))[label]) ** 2).sum()
    return total


def nms(boxes, scores, score_threshold, iou_threshold, across_classes=False):
    """Returns the (box index, label) pairs that survive, in descending score order."""
    pairs = [(i, int(row.argmax())) for i, row in enumerate(scores)] if across_classes else np.ndindex(scores.shape)
    candidates = [pair for pair in pairs if scores[pair] > score_threshold]
    selected = []
    for index, label in sorted(candidates, key=lambda pair: -scores[pair]):
        suppressors = [other for other, other_label in selected if across_classes or other_label == label]
        if all(compute_iou(boxes[index], boxes[other]) <= iou_threshold for other in suppressors):
            selected.append((index, label))
    return selected


def compute_average_precision(detections, split, label, metric):
    rows = sorted(np.flatnonzero(detections.labels == label), key=lambda row: -detections.scores[row])
    positive_count = sum(((sample.labels == label) & ~sample.difficult).sum() for sample in split.samples)
    matched_objects = set()
    detection_count = 0
    curve = []  # (true positive count, precision) after each detection.
    for row in rows:
        image_index = detections.images[row]
        sample = split.samples[image_index]
        ious = {i: compute_iou(detections.boxes[row], sample.boxes[i]) for i in np.flatnonzero(sample.labels == label)}
        object_index = max(ious, key=ious.get, default=None)
        is_match = object_index is not None and ious[object_index] >= 0.5
        if is_match and sample.difficult[object_index]:
            continue
        detection_count += 1
        if is_match:
            matched_objects.add((image_index, object_index))
        curve.append((len(matched_objects), len(matched_objects) / detection_count))

    def get_interpolated_precision(min_true_positives):
        return max((precision for count, precision in curve if count >= min_true_positives), default=0)

    if metric == "voc07":
        return np.mean([get_interpolated_precision(tenths * positive_count / 10) for tenths in range(11)])
    return sum(map(get_interpolated_precision, range(1, len(matched_objects) + 1))) / positive_count


def convert_darknet_output(vectors, predictor_count, class_count=20):
    """Rearranges Darknet's flat output (all classes, then confidences, then boxes) as [..., 7, 7, 5B + C]."""
    output = np.zeros((*vectors.shape[:-1], 7, 7, 5 * predictor_count + class_count), vectors.dtype)
    for cell_index in range(49):
        cell = output[..., cell_index // 7, cell_index % 7, :]
        cell[..., 5 * predictor_count :] = vectors[..., cell_index * class_count : (cell_index + 1) * class_count]
        for predictor in range(predictor_count):
            flat_index = cell_index * predictor_count + predictor
            box_start = 49 * (class_count + predictor_count) + 4 * flat_index
            cell[..., 5 * predictor : 5 * predictor + 4] = vectors[..., box_start : box_start + 4]
            cell[..., 5 * predictor + 4] = vectors[..., 49 * class_count + flat_index]
    return output


def darknet_resize(image, size):
    height, width, _ = image.shape
    result = np.zeros((size, size, 3))
    for row, column in np.ndindex(size, size):
        y, x = row * (height - 1) / (size - 1), column * (width - 1) / (size - 1)
        for source_row, row_weight in ((int(y), 1 - y % 1), (min(int(y) + 1, height - 1), y % 1)):
            for source_column, column_weight in ((int(x), 1 - x % 1), (min(int(x) + 1, width - 1), x % 1)):
                result[row, column] += row_weight * column_weight * image[source_row, source_column]
    return result

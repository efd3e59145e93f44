"""Finds duplicates among audited samples: copies, re-encoded images, and similar frames with similar labels."""

import collections
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Integer

from yolo_jax.data.inspection import THUMBNAIL_SIZE
from yolo_jax.data.samples import Problem, Sample, Split

THUMBNAIL_VALUE_COUNT = THUMBNAIL_SIZE**2 * 3
MAX_PIXEL_DISTANCE = 8.0  # The RMS difference between the thumbnails of duplicates, in 8-bit levels.
MAX_RELATIVE_PIXEL_DISTANCE = 0.2  # The same as a fraction of their contrast, since low-contrast images are all close.
MAX_BOX_DISTANCE = 0.15  # The difference between the box coordinates of duplicates, as a fraction of the box size.
INITIAL_NEIGHBOR_COUNT = 6
MAX_AUGMENTED_COPIES = 20
MAX_VALUES_PER_COMPARISON = 1 << 20  # Bounds the memory of one vectorized comparison.
ROBOFLOW_MARKER = ".rf."  # Roboflow names an augmented copy ORIGINAL.rf.HASH.


def stack_thumbnails(samples: Sequence[Sample]) -> Float[np.ndarray, "samples 64 3"]:
    """Returns the thumbnails of `samples` as float32 in 0..255."""
    data = b"".join(sample.thumbnail for sample in samples)
    return np.frombuffer(data, np.uint8).reshape(-1, THUMBNAIL_SIZE**2, 3).astype(np.float32)


def compute_contrast(thumbnails: Float[np.ndarray, "samples 64 3"]) -> Float[np.ndarray, " samples"]:
    """Returns the RMS contrast of each thumbnail."""
    return np.asarray(thumbnails.var(axis=1).mean(axis=1) ** 0.5)


def get_original_name(sample: Sample) -> str:
    """Returns the sample's name without the suffix that Roboflow adds to augmented copies."""
    return sample.name.split(ROBOFLOW_MARKER)[0]


def find_duplicate_groups(samples: Sequence[Sample]) -> Integer[np.ndarray, " samples"]:
    """Returns, for each sample, the index of its group's representative, which is the group's first sample.

    Every member is a duplicate of the representative itself, so a chain of similar images does not form one group.
    """
    groups = _find_exact_groups(samples)
    indices_by_labels = collections.defaultdict(list)
    for index, sample in enumerate(samples):
        # Similar images without objects, such as a fixed camera's empty frames, leak no labels between splits.
        if groups[index] == index and len(sample.labels):
            indices_by_labels[tuple(sorted(sample.labels.tolist()))].append(index)
    representatives = np.arange(len(samples))
    for indices in indices_by_labels.values():
        if len(indices) > 1:
            near_duplicates = NearDuplicateIndex([samples[index] for index in indices])
            representatives[indices] = np.array(indices)[near_duplicates.find_representatives()]
    return representatives[groups]


def find_cross_split_duplicates(splits: Sequence[Split]) -> list[Problem]:
    """Returns a problem for each image that duplicates one in an earlier split, which would inflate mAP."""
    if len(splits) < 2:
        return []
    samples = [sample for split in splits for sample in split.samples]
    split_names = [split.name for split in splits for _ in split.samples]
    problems = []
    for index, representative in enumerate(find_duplicate_groups(samples).tolist()):
        if split_names[index] != split_names[representative]:
            kind = f"image of {split_names[index]} with a duplicate or near-duplicate in {split_names[representative]}"
            problems.append(Problem(str(samples[index].image), kind, f"matches {samples[representative].image}"))
    return problems


def _find_exact_groups(samples: Sequence[Sample]) -> Integer[np.ndarray, " samples"]:
    """Groups samples with the same file, the same Roboflow original, or the same thumbnail and labels."""
    copy_counts = collections.Counter(get_original_name(sample) for sample in samples if ROBOFLOW_MARKER in sample.name)
    # A name with more copies than this is a generic file name that unrelated images share.
    max_copy_count = max(MAX_AUGMENTED_COPIES, len(samples) / 4)
    first_index_by_key: dict[object, int] = {}
    groups = np.arange(len(samples))
    for index, sample in enumerate(samples):
        keys: list[object] = [(sample.checksum, sample.thumbnail)]
        if 0 < copy_counts[get_original_name(sample)] < max_copy_count:
            keys.append(get_original_name(sample))
        if len(sample.labels):
            keys.append((sample.thumbnail, sample.labels.tobytes(), sample.boxes.tobytes()))
        groups[index] = min(groups[first_index_by_key.setdefault(key, index)] for key in keys)
    return groups


class NearDuplicateIndex:
    """Finds near-duplicates among samples that have the same number of objects of each class.

    A k-d tree over an 8-value descriptor of each sample finds a few candidates, which are then compared in full.
    """

    def __init__(self, samples: Sequence[Sample]) -> None:
        from scipy.spatial import KDTree  # Slow to import, and evaluation seldom needs it.

        sample_count = len(samples)
        thumbnails = stack_thumbnails(samples)
        self._pixels = thumbnails.reshape(sample_count, -1)
        self._tolerances = np.minimum(MAX_PIXEL_DISTANCE, MAX_RELATIVE_PIXEL_DISTANCE * compute_contrast(thumbnails))
        self._boxes = np.stack([sample.get_normalized_boxes() for sample in samples])
        self._labels = np.stack([sample.labels for sample in samples])

        # Each half of the descriptor is scaled so that it differs by at most 1 between duplicates.
        quadrants = thumbnails.reshape(sample_count, 2, THUMBNAIL_SIZE // 2, 2, THUMBNAIL_SIZE // 2, 3)
        brightness = quadrants.mean((2, 4, 5)).reshape(sample_count, 4) / (2 * MAX_PIXEL_DISTANCE)
        mean_box = self._boxes.mean(1) / (2 * MAX_BOX_DISTANCE)
        self._descriptors = np.concatenate([brightness, mean_box], 1)
        self._tree = KDTree(self._descriptors, balanced_tree=False)

    def find_representatives(self) -> Integer[np.ndarray, " samples"]:
        """Returns, for each sample, the index of its group's first sample."""
        sample_count = len(self._descriptors)
        all_indices = np.arange(sample_count)
        representatives = np.full(sample_count, -1)
        nearest_duplicates = self._query_duplicates(all_indices, INITIAL_NEIGHBOR_COUNT)
        has_duplicate = (nearest_duplicates >= 0).sum(1) > 1  # Each sample also finds itself.
        for index in np.flatnonzero(has_duplicate).tolist():
            if representatives[index] >= 0:
                continue
            neighbors = nearest_duplicates[index]
            # Widen the search only while over a third of the neighbors are duplicates that have no group yet.
            while len(neighbors) < sample_count:
                ungrouped_count = (representatives[neighbors[neighbors >= 0]] < 0).sum()
                if 3 * ungrouped_count <= len(neighbors):
                    break
                neighbors = self._query_duplicates(all_indices[[index]], 4 * len(neighbors))[0]
            members = neighbors[(neighbors > index) & (representatives[neighbors] < 0)]
            representatives[[index, *members]] = index
        return np.where(representatives < 0, all_indices, representatives)

    def _query_duplicates(
        self, indices: Integer[np.ndarray, " queries"], neighbor_count: int
    ) -> Integer[np.ndarray, "queries neighbors"]:
        """Returns the nearest neighbors of each sample in `indices`, with -1 for those that are not its duplicates."""
        eps = 0.5  # The search is approximate, so the radius has the same margin.
        _, neighbors = self._tree.query(
            self._descriptors[indices], neighbor_count, eps=eps, distance_upper_bound=2**0.5 * (1 + eps)
        )
        is_self = neighbors == indices[:, None]
        duplicates = np.where(is_self, neighbors, -1)
        rows, columns = np.nonzero((neighbors < len(self._descriptors)) & ~is_self)
        values_per_pair = THUMBNAIL_VALUE_COUNT + 4 * self._labels.shape[1] ** 2
        chunk_size = max(1, MAX_VALUES_PER_COMPARISON // values_per_pair)
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            candidates = neighbors[rows[chunk], columns[chunk]]
            is_duplicate = self._compare_pairs(indices[rows[chunk]], candidates)
            duplicates[rows[chunk], columns[chunk]] = np.where(is_duplicate, candidates, -1)
        return duplicates

    def _compare_pairs(
        self, first: Integer[np.ndarray, " pairs"], second: Integer[np.ndarray, " pairs"]
    ) -> Bool[np.ndarray, " pairs"]:
        """Returns whether each pair has similar thumbnails, and each of its objects has a similar one in the other."""
        difference = self._pixels[first] - self._pixels[second]
        mean_squared_error = np.einsum("ij,ij->i", difference, difference) / THUMBNAIL_VALUE_COUNT
        is_duplicate = mean_squared_error <= np.minimum(self._tolerances[first], self._tolerances[second]) ** 2

        first, second = first[is_duplicate], second[is_duplicate]
        first_boxes, second_boxes = self._boxes[first, :, None], self._boxes[second, None]
        size_sums = first_boxes[..., 2:] - first_boxes[..., :2] + second_boxes[..., 2:] - second_boxes[..., :2]
        mean_sizes = np.tile(size_sums, 2) / 2
        is_same_box = (np.abs(first_boxes - second_boxes) <= MAX_BOX_DISTANCE * mean_sizes).all(-1)
        is_same_object = is_same_box & (self._labels[first, :, None] == self._labels[second, None])
        is_duplicate[is_duplicate] = is_same_object.any(1).all(1) & is_same_object.any(2).all(1)
        return np.asarray(is_duplicate)

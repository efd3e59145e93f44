"""Writes detections as a dataset of images and labels, for correction in a labeling tool and for `--data`.

No file is ever replaced. An image that already has labels in the directory keeps them, so the command can be repeated
after some have been corrected.
"""

import collections
import contextlib
import functools
import hashlib
import io
import itertools
import logging
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from yolo_jax.data.files import IMAGE_SUFFIXES, File, list_files
from yolo_jax.data.formats.registry import find_readers, read_labels
from yolo_jax.data.formats.writers import LABEL_WRITERS, LabeledImage, format_class_list, validate_xml_text
from yolo_jax.data.formats.yolo_config import find_class_lists, find_config_files, read_config
from yolo_jax.data.labels import MissingImage
from yolo_jax.data.layout import DatasetFileIndex, PathKey, get_directory_key, normalize_file_name, normalize_path
from yolo_jax.errors import UserError, validate_choice
from yolo_jax.inference.result import Result
from yolo_jax.ops.boxes import box_area
from yolo_jax.ops.class_names import normalize_class_name
from yolo_jax.reports.result_files import ResultWriter, get_source_path
from yolo_jax.reports.yolo_labels import CLASSES_FILENAME
from yolo_jax.runtime.console import format_count
from yolo_jax.runtime.storage import atomic_write, write_text

logger = logging.getLogger(__name__)

DEFAULT_LABEL_FORMAT = "voc"  # Its labels have class names and no ids, so they cannot conflict with a class list.
IMAGE_DIRECTORY = PurePosixPath("images")  # For the formats that have one label file for all images.
FRAME_JPEG_QUALITY = 95


@contextlib.contextmanager
def open_prelabel_writer(
    directory: Path, label_format: str, class_names: Sequence[str], input_paths: Sequence[Path]
) -> Iterator[ResultWriter]:
    """Opens a writer that adds each image or video frame, with its detections as labels, to a dataset.

    Args:
      directory: the dataset. An input image outside it is copied into it.
      label_format: a key of `LABEL_WRITERS`.
      class_names: the detector's.
      input_paths: all inputs.

    Yields:
      A function that writes one result. A format with one file for all images is written on exit.

    Raises:
      UserError: before any file is written, if the new labels cannot form one dataset with those in `directory`.
    """
    validate_choice("The label format", label_format, LABEL_WRITERS)
    dataset = _PrelabelDataset(directory, label_format, class_names, input_paths)
    yield dataset.add_result
    dataset.finish()


class _PrelabelDataset:
    """Adds label files to a directory. Paths of type `PurePosixPath` are relative to that directory."""

    def __init__(
        self, directory: Path, label_format: str, class_names: Sequence[str], input_paths: Sequence[Path]
    ) -> None:
        self._directory = directory
        self._writer = LABEL_WRITERS[label_format]
        self._class_names = class_names
        file_index = DatasetFileIndex(str(directory), list_files(directory) if directory.exists() else [], directory)
        self._labeled_paths = _find_labeled_images(file_index, label_format)
        self._class_list = _read_class_list(file_index, class_names) if label_format == "yolo" else None
        image_directory = PurePosixPath() if self._writer.is_per_image else IMAGE_DIRECTORY
        self._images = _ImageStore(directory, image_directory, file_index, input_paths)
        if self._writer.is_per_image:
            _validate_distinct_stems(self._images.internal_paths, has_class_list=self._class_list is not None)
        if self._writer.suffix == ".xml":
            for text in (*class_names, *map(str, input_paths)):
                validate_xml_text(text)
        self._pending_images: list[LabeledImage] = []
        self._written_count = self._skipped_count = 0

    def add_result(self, result: Result) -> None:
        path = self._images.add_image(result)
        label_path = self._directory / path.with_suffix(self._writer.suffix)
        if path in self._labeled_paths or (self._writer.is_per_image and os.path.lexists(label_path)):
            self._skipped_count += 1
            return
        has_area = box_area(result.boxes.round(2)) > 0  # A box outside the image has been clipped to its edge.
        image = LabeledImage(path, result.size, *(x[has_area] for x in (result.boxes, result.scores, result.labels)))
        class_list_path = label_path.with_name(CLASSES_FILENAME)  # LabelImg needs it beside the labels.
        if self._class_list and not os.path.lexists(class_list_path):
            write_text(class_list_path, format_class_list(self._class_list))
        if self._writer.is_per_image:
            write_text(label_path, self._writer.format_file([image], self._class_names), durable=False)
        else:
            name = path.relative_to(IMAGE_DIRECTORY) if path.is_relative_to(IMAGE_DIRECTORY) else path
            self._pending_images.append(image._replace(path=name))
        self._labeled_paths.add(path)
        self._written_count += 1

    def finish(self) -> None:
        """Writes the label file of a format that has one for all images, and logs the counts."""
        if self._pending_images:
            stems = _iterate_names(self._writer.shared_file_stem)
            paths = (self._directory / f"{stem}{self._writer.suffix}" for stem in stems)
            label_path = next(path for path in paths if not os.path.lexists(path))
            write_text(label_path, self._writer.format_file(self._pending_images, self._class_names))
        message = f"pre-labeled {format_count(self._written_count, 'image')} in {self._writer.name}"
        if self._skipped_count:
            message += f"; kept the existing labels of {format_count(self._skipped_count, 'image')}"
        data_flag = shlex.quote(f"--data=YOUR_DATASET+{self._directory}")
        logger.info("%s. Correct the labels, and then train with %s", message, data_flag)


class _ImageStore:
    """Finds or creates each input's image file in the dataset's directory. New files go to `image_directory` in it.

    Attributes:
      internal_paths: the path within the directory of each input image that is already there.
    """

    def __init__(
        self, directory: Path, image_directory: PurePosixPath, file_index: DatasetFileIndex, input_paths: Sequence[Path]
    ) -> None:
        self._directory = directory
        self._image_directory = image_directory
        self._file_index = file_index
        self._used_stems = {_get_stem_key(file.name) for file in (*file_index.files, *file_index.broken_links)}
        image_paths = {os.path.abspath(image.path): image.name for image in file_index.images}
        self.internal_paths = {
            path: image_paths[os.path.abspath(path)] for path in input_paths if os.path.abspath(path) in image_paths
        }
        parents = [os.path.abspath(path.parent) for path in input_paths if path not in self.internal_paths]
        self._input_root = os.path.commonpath(parents) if parents else ""

    def add_image(self, result: Result) -> PurePosixPath:
        """Returns the path of the image of `result`, which is written unless the directory has an identical file."""
        source_path = get_source_path(result)
        if result.frame is None and source_path in self.internal_paths:
            return self.internal_paths[source_path]
        content, stem, suffix = _encode_image(result, source_path)
        digest = hashlib.sha256(content).digest()
        if digest not in self._paths_by_digest:
            parent = self._get_parent(source_path)
            # A hidden file is not part of a dataset.
            candidates = (parent / f"{name}{suffix}" for name in _iterate_names(stem.lstrip(".") or "image"))
            path = next(candidate for candidate in candidates if self._is_available(candidate))
            with atomic_write(self._directory / path, durable=False) as temporary_path:
                temporary_path.write_bytes(content)
            self._used_stems.add(_get_stem_key(path))
            self._paths_by_digest[digest] = path
        return self._paths_by_digest[digest]

    @functools.cached_property
    def _paths_by_digest(self) -> dict[bytes, PurePosixPath]:
        images = (image for image in self._file_index.images if image.broken_link_target is None)
        return {hashlib.sha256(image.read()).digest(): image.name for image in images}

    def _get_parent(self, source_path: Path) -> PurePosixPath:
        """Returns the directory for a new file, which mirrors the directory structure of the inputs."""
        if source_path in self.internal_paths:  # An animation.
            return self.internal_paths[source_path].parent
        parts = Path(os.path.abspath(source_path.parent)).relative_to(self._input_root).parts
        return self._image_directory.joinpath(*(part.lstrip(".") for part in parts))

    def _is_available(self, path: PurePosixPath) -> bool:
        is_used = _get_stem_key(path) in self._used_stems or os.path.lexists(self._directory / path)
        return not is_used and not _is_class_list_stem(path)


def _encode_image(result: Result, source_path: Path) -> tuple[bytes, str, str]:
    """Returns the content, stem and extension of the image file for `result`."""
    if result.frame is None and source_path.suffix.lower() in IMAGE_SUFFIXES:
        return File.from_path(source_path).read(), source_path.stem, source_path.suffix
    buffer = io.BytesIO()
    if result.frame is None:
        result.load_pil_image().save(buffer, "PNG")
        return buffer.getvalue(), source_path.name, ".png"
    result.load_pil_image().save(buffer, "JPEG", quality=FRAME_JPEG_QUALITY)
    return buffer.getvalue(), f"{source_path.stem}_{result.frame:06d}", ".jpg"


def _iterate_names(stem: str) -> Iterator[str]:
    return itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))


def _get_stem_key(path: PurePosixPath) -> PathKey:
    """Returns a key that is equal for the files that a label reader could pair, such as a.xml and images/A.jpg."""
    return (*get_directory_key(path.parent), normalize_file_name(path.stem))


def _is_class_list_stem(path: PurePosixPath) -> bool:
    return f"{normalize_file_name(path.stem)}.txt" == CLASSES_FILENAME


def _find_labeled_images(file_index: DatasetFileIndex, label_format: str) -> set[PurePosixPath]:
    """Returns the images that already have labels. Raises `UserError` if `--data` could not read added labels."""
    source = file_index.source
    advice = "Pass a new directory to --labels, and join it to this one with --data=DATASET+DIRECTORY."
    has_image_sets = any("imagesets" in normalize_path(directory) for directory in file_index.directories)
    if has_image_sets or find_config_files(file_index):
        raise UserError(f"{source} lists its own splits or classes, so new labels would not be part of it. {advice}")
    if not find_readers(file_index):
        return set()
    index = read_labels(file_index)
    if index.label_format != label_format:
        existing_name, new_name = LABEL_WRITERS[index.label_format].name, LABEL_WRITERS[label_format].name
        raise UserError(
            f"{source} has labels in {existing_name}, which cannot be mixed with {new_name}. "
            f"Pass --label-format={index.label_format}, or a new directory to --labels."
        )
    samples = [sample for samples in index.splits.values() for sample in samples]
    for sample in samples:
        if isinstance(sample.image, MissingImage):
            raise UserError(f"{source} has labels without their image, such as {sample.origin}. {advice}")
    return {sample.image.name for sample in samples if isinstance(sample.image, File)}


def _read_class_list(file_index: DatasetFileIndex, class_names: Sequence[str]) -> Sequence[str]:
    """Returns the lines for a new classes.txt: `class_names`, and any classes that a labeling tool has appended.

    Raises:
      UserError: if an existing class list gives the ids of `class_names` other names.
    """
    class_lists = [class_names]
    expected_keys = list(map(normalize_class_name, class_names))
    for file in find_class_lists(file_index):
        class_lists.append(list(read_config(file, file_index).class_names.values()))
        if list(map(normalize_class_name, class_lists[-1][: len(class_names)])) != expected_keys:
            raise UserError(
                f"{file} does not start with the model's classes ({', '.join(class_names)}), so the class ids would "
                "be wrong. Pass a new directory to --labels."
            )
    return max(class_lists, key=len)


def _validate_distinct_stems(internal_paths: dict[Path, PurePosixPath], has_class_list: bool) -> None:
    """Raises `UserError` if the label file of an image would have the name of another image's, or of classes.txt."""
    stem_counts = collections.Counter(map(_get_stem_key, internal_paths.values()))
    for input_path, path in internal_paths.items():
        if stem_counts[_get_stem_key(path)] > 1 or (has_class_list and _is_class_list_stem(path)):
            raise UserError(
                f"The label file of {input_path} would have the same name as another file. Rename the image, or pass "
                "a new directory to --labels."
            )

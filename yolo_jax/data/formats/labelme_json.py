"""LabelMe JSON, which X-AnyLabeling also writes: one file per image, with a list of shapes."""

import base64
import collections
import dataclasses
import math
import posixpath
import re
from typing import Any, ClassVar

from yolo_jax.data import labels
from yolo_jax.data.files import File
from yolo_jax.data.formats.json_file import parse_json, translate_schema_errors
from yolo_jax.data.formats.reader import SHAPE_WITHOUT_AREA, DatasetIndexBuilder
from yolo_jax.data.layout import DatasetFileIndex, get_image_stem, normalize_file_name, parse_portable_path
from yolo_jax.data.pairing import ImageQuery, ImageResolver
from yolo_jax.data.samples import DatasetIndex, ImageSource, Problem
from yolo_jax.errors import UserError

SHAPE_TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
RESERVED_LABELS = ("__ignore__", "_background_")  # LabelMe's own converters do not treat these as classes.


@dataclasses.dataclass(frozen=True)
class EmbeddedImage:
    """The copy of the image that LabelMe stores in a label file's `imageData`."""

    file: File

    def __str__(self) -> str:
        return f"the image in {self.file}"

    def read(self) -> bytes:
        with translate_schema_errors(LabelMeJsonReader.NAME, self.file):
            return base64.b64decode(parse_json(self.file)["imageData"])


class LabelMeJsonReader:
    """The `LabelReader` for LabelMe JSON."""

    KEY: ClassVar[str] = "labelme"
    NAME: ClassVar[str] = "LabelMe JSON"
    SUFFIXES: ClassVar[tuple[str, ...]] = (".json",)

    def __init__(self, file_index: DatasetFileIndex) -> None:
        self.file_index = file_index
        self.is_declared = False
        self._builder = DatasetIndexBuilder(file_index)
        files = file_index.get_files(".json")
        labelme_files = {file for file in files if re.search(rb'"(shapes|imageData)"', file.read_text_prefix())}
        # Also include each JSON file that has an image's stem, so that a corrupt label file is reported, not skipped.
        image_stems = file_index.image_stems if labelme_files else set()
        self.label_files = [
            file for file in files if file in labelme_files or normalize_file_name(file.name.stem) in image_stems
        ]
        self._label_stems = {normalize_file_name(file.name.stem) for file in self.label_files}

    def read(self) -> DatasetIndex:
        builder = self._builder
        queries = (ImageQuery(file.name.stem, file.directory) for file in self.label_files)
        resolver = ImageResolver(self.file_index, queries)
        images_by_path = {normalize_file_name(str(image.name)): image for image in self.file_index.images}
        for file in self.label_files:
            try:
                with translate_schema_errors(self.NAME, file):
                    document = parse_json(file)
                    annotations = self._parse_annotations(file, document["shapes"])
                    size = labels.parse_image_size(document.get("imageWidth"), document.get("imageHeight"), str(file))
                    image = self._find_image(file, document, resolver, images_by_path)
                builder.add_sample(labels.make_sample(file.name.stem, image, str(file), size, annotations), file.name)
            except UserError as error:
                builder.add_error(file, error)
        builder.detect_normalized_boxes(self.file_index.source)
        return builder.build(self.label_files, sort_classes=True)

    def _parse_annotations(self, file: File, shapes: Any) -> list[labels.Annotation]:
        labels.validate_object_count(len(shapes), str(file))
        corners_by_object: dict[tuple[int, bool, object], list[float]] = collections.defaultdict(list)
        for position, shape in enumerate(shapes, 1):
            location = f"{file}: shape {position}"
            class_name = shape["label"]
            shape_type = shape.get("shape_type") or "polygon"
            if class_name is None or not class_name.strip():
                raise UserError(f"{location} has no label.")
            if shape_type in SHAPE_TYPES_WITHOUT_AREA or class_name.strip().lower() in RESERVED_LABELS:
                self._builder.problems.append(Problem(str(file), SHAPE_WITHOUT_AREA, class_name))
                continue
            # Polygons and masks with the same class and `group_id` are parts of one object.
            group_id = shape.get("group_id") if shape_type in ("polygon", "mask") else None
            object_id = ("shape", position) if group_id is None else ("group", group_id)
            key = (self._builder.classes.get_or_add(class_name), bool(shape.get("difficult")), object_id)
            corners_by_object[key].extend(_parse_box(shape_type, shape["points"], location))
        return [
            labels.Annotation(labels.compute_bounding_box(corners, str(file)), label, is_difficult)
            for (label, is_difficult, _), corners in corners_by_object.items()
        ]

    def _find_image(
        self, file: File, document: Any, resolver: ImageResolver, images_by_path: dict[str, File]
    ) -> ImageSource:
        recorded_path = parse_portable_path(document.get("imagePath") or "")
        recorded_stem = get_image_stem(recorded_path)
        recorded_image = images_by_path.get(normalize_file_name(posixpath.normpath(file.directory / recorded_path)))
        if recorded_image and normalize_file_name(recorded_stem) == normalize_file_name(file.name.stem):
            return recorded_image
        # Pairs of files are often renamed without updating `imagePath`, so the label file's own stem has priority.
        image = resolver.find_image(ImageQuery(file.name.stem, file.directory, recorded_path.name))
        if image is None and normalize_file_name(recorded_stem) not in self._label_stems:
            image = recorded_image or resolver.find_image(ImageQuery(recorded_stem, file.directory, recorded_path.name))
        if image is None and document.get("imageData"):
            return EmbeddedImage(file)
        return image or labels.MissingImage(recorded_path.name or f"{file.name.stem}.*", str(file))


def _parse_box(shape_type: str, points: Any, location: str) -> labels.Box:
    coordinates = [labels.parse_float(value, f"{location}: a point") for point in points for value in point]
    if shape_type != "circle":
        return labels.compute_bounding_box(coordinates, location)
    center_x, center_y, *point_on_circle = coordinates
    radius = math.dist((center_x, center_y), point_on_circle)
    return labels.convert_center_to_xyxy(center_x, center_y, radius, radius)

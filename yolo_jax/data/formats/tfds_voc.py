"""TFDS's VOC builder, changed to need neither TensorFlow nor VOC 2012's unlabeled test archive."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from tensorflow_datasets.object_detection import voc

from yolo_jax.data.files import File, list_archive_members
from yolo_jax.data.formats.voc_archives import Archive, download_archives
from yolo_jax.data.formats.voc_xml import CORNER_TAGS
from yolo_jax.data.formats.xml_file import parse_xml

# The archive and the ImageSets list of each TFDS split.
SPLIT_SOURCES = {"train": ("trainval", "train"), "validation": ("trainval", "val"), "test": ("test", "test")}


class Voc(voc.Voc, skip_registration=True):  # type: ignore[misc, call-arg]
    """Writes the same records as its base class."""

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        file_names = dict(self.builder_config.filenames)
        if not self.builder_config.has_test_annotations:
            del file_names["test"]
        url_infos = {info.filename: info for info in voc.Voc.url_infos.values()}
        archives = [Archive(name, int(url_infos[name].size), url_infos[name].checksum) for name in file_names.values()]
        paths = download_archives(archives, Path(dl_manager.download_dir))
        # TFDS's extractor needs TensorFlow, so the archives are read in place.
        members_by_archive = {
            archive_name: {str(member.name): member for member in list_archive_members(path)}
            for archive_name, path in zip(file_names, paths, strict=True)
        }
        return {
            split: self._generate_examples(members_by_archive[archive_name], list_name)
            for split, (archive_name, list_name) in SPLIT_SOURCES.items()
            if archive_name in members_by_archive
        }

    def _generate_examples(self, members: Any, list_name: str) -> Iterator[tuple[str, dict[str, Any]]]:
        root = f"VOCdevkit/VOC{self.builder_config.year}"
        for _, image_id in members[f"{root}/ImageSets/Main/{list_name}.txt"].read_lines():
            objects = list(_parse_objects(members[f"{root}/Annotations/{image_id}.xml"]))
            example = {
                "image": io.BytesIO(members[f"{root}/JPEGImages/{image_id}.jpg"].read()),
                "image/filename": f"{image_id}.jpg",
                "objects": objects,
                "labels": sorted({record["label"] for record in objects}),
                "labels_no_difficult": sorted({record["label"] for record in objects if not record["is_difficult"]}),
            }
            yield image_id, example


def _parse_objects(file: File) -> Iterator[dict[str, Any]]:
    root = parse_xml(file)
    assert root is not None
    width = float(root.findtext("size/width", ""))
    height = float(root.findtext("size/height", ""))
    for element in root.findall("object"):
        xmin, ymin, xmax, ymax = (float(element.findtext(f"bndbox/{tag}", "")) for tag in CORNER_TAGS)
        yield {
            "label": element.findtext("name", "").lower(),
            "pose": element.findtext("pose", "unspecified").lower(),
            "bbox": tfds.features.BBox(ymin / height, xmin / width, ymax / height, xmax / width),
            "is_truncated": element.findtext("truncated") == "1",
            "is_difficult": element.findtext("difficult") == "1",
        }

"""Prepares tiny TFDS datasets."""

import io
import json

import numpy as np
import tensorflow_datasets as tfds
from tensorboardX.record_writer import RecordWriter

from yolo_jax.data.images import encode_png

PNG = encode_png(np.zeros((10, 20, 3), np.uint8))
BOX = tfds.features.BBox(ymin=0.1, xmin=0.2, ymax=0.5, xmax=0.6)
PIXEL_BOX = [4, 1, 12, 5]  # `BOX` on `PNG`, as xyxy.


def create_class_label():
    return tfds.features.ClassLabel(names=["cat", "dog"])


def create_object_features(**features):
    object_features = {"bbox": tfds.features.BBoxFeature(), "label": create_class_label()} | features
    return {"objects": tfds.features.Sequence(object_features)}


def create_example(label="dog", **fields):
    return {"objects": [{"bbox": BOX, "label": label} | fields]}


def define_builder(name, features=None, splits=None, version="1.0.0", config_names=(), is_registered=False):
    """Returns a builder class. `splits` maps split names to examples. Each example gets an "image" feature."""
    features = features or create_object_features()
    splits = splits or {"train": [create_example()]}

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version(version)
        BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=config_name) for config_name in config_names)

        def _info(self):
            feature_tree = tfds.features.FeaturesDict({"image": tfds.features.Image()} | features)
            return tfds.core.DatasetInfo(builder=self, features=feature_tree)

        def _split_generators(self, _):
            return {split: self._generate_examples(examples) for split, examples in splits.items()}

        def _generate_examples(self, examples):
            for index, example in enumerate(examples):
                yield index, {"image": io.BytesIO(PNG)} | example

    return type(name, (Builder,), {"name": name, "__module__": __name__}, skip_registration=not is_registered)


def prepare_dataset(data_directory, name, *arguments, config=None, **options):
    """Prepares a dataset whose builder is not registered, and returns the builder. See `define_builder`."""
    builder_class = define_builder(name, *arguments, **options)
    builder = builder_class(data_dir=data_directory, config=config, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder


def convert_to_tfrecords(directory):
    """Converts a prepared dataset in place. TFDS needs TensorFlow to write TFRecords, and tensorboardX does not."""
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    for path in directory.glob("*.array_record-*"):
        source = ArrayRecordDataSource([str(path)])
        writer = RecordWriter(str(path.with_name(path.name.replace("array_record", "tfrecord"))))
        for index in range(len(source)):
            writer.write(source[index])
        writer.close()
        path.unlink()
    info_path = directory / "dataset_info.json"
    info_path.write_text(json.dumps(json.loads(info_path.read_text()) | {"fileFormat": "tfrecord"}))
    return directory

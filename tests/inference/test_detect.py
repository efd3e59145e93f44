import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest

import yolo_jax as yj
from tests.support.commands import create_smooth_image
from tests.support.factories import create_synthetic_splits, create_tiny_detector, write_file
from tests.support.videos import write_video
from yolo_jax.data.audit import audit_and_report
from yolo_jax.data.synthetic import CLASS_NAMES

IMAGE = np.asarray(create_smooth_image())


def test_detect_accepts_paths_arrays_and_videos(detector):
    create_smooth_image().save("a.png")
    create_smooth_image().save("a.gif", save_all=True, append_images=[create_smooth_image(seed=1)])
    write_video("clip.mp4", timestamps=range(2))
    results = list(yj.detect(detector, [Path("a.png"), IMAGE, IMAGE / 255, "clip.mp4", "a.gif"]))
    assert [result.frame for result in results] == [None, None, None, 0, 1, 0, 1]
    expected = yj.predict(detector, IMAGE)
    for result in results[:3]:
        np.testing.assert_array_equal(result.image, IMAGE)
        np.testing.assert_allclose(result.boxes, expected.boxes[expected.valid], atol=0.1)
        assert list(result.names) == [detector.class_names[label] for label in expected.labels[expected.valid]]
    annotated_image = np.asarray(yj.draw(IMAGE, expected, detector.class_names))
    assert annotated_image.shape == IMAGE.shape
    assert (annotated_image != IMAGE).any()


def test_detect_accepts_infinite_iterable(detector):
    assert len(list(itertools.islice(yj.detect(detector, itertools.repeat(IMAGE)), 3))) == 3


def test_detect_raises_on_unreadable_file(detector):
    with pytest.raises(yj.UserError, match="not an image"):
        list(yj.detect(detector, write_file(Path("b.jpg"), "text")))


def test_detect_and_evaluate_keep_all_detections_of_crowded_image():
    detector = create_tiny_detector(names=(*CLASS_NAMES, *map(str, range(116))))
    candidate_count = 3 * 3 * 2 * 120
    split = audit_and_report(create_synthetic_splits(val=1)[0])
    image = yj.read_image(split.samples[0].image)
    expected_count = int(yj.predict(detector, image, 0.001, 0.5, max_detections=candidate_count).valid.sum())
    assert expected_count > 400
    assert len(next(yj.detect(detector, image, 0.001, 0.5)).scores) == pytest.approx(expected_count, abs=3)
    assert yj.evaluate(detector, split).to_dict()["detections"] == pytest.approx(expected_count, abs=3)
    assert len(next(yj.detect(detector, image, -1.0, 1.0)).scores) == candidate_count


def test_detect_applies_max_detections(detector):
    assert len(next(yj.detect(detector, IMAGE, -1.0, 1.0, max_detections=7)).scores) == 7


def test_detect_and_predict_default_to_model_thresholds(detector):
    yj.save(dataclasses.replace(detector, score_threshold=0.3, iou_threshold=0.1), "model.safetensors")
    loaded = yj.load("model.safetensors")
    expected = yj.predict(detector, IMAGE, 0.3, 0.1)
    default_count = yj.predict(detector, IMAGE).valid.sum()
    np.testing.assert_array_equal(yj.predict(loaded, IMAGE).scores, expected.scores)
    assert len(next(yj.detect(loaded, IMAGE)).scores) == expected.valid.sum() < default_count
    assert yj.predict(loaded, IMAGE, 0.2, 0.4).valid.sum() == default_count

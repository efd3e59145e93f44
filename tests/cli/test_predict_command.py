import csv
import os
import signal
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.commands import create_smooth_image, limit_file_size, read_json, run_command, write_smooth_image
from tests.support.factories import write_file
from tests.support.videos import HttpCameraHandler, create_noise_frame, start_server, write_video
from yolo_jax.data.audit import audit_and_report
from yolo_jax.data.sources import read_dataset_index
from yolo_jax.inference.video import read_frames
from yolo_jax.reports import drawing
from yolo_jax.reports.video_file import open_video_writer

# Leaves the temporary files of a killed `predict`, without the cost of importing JAX.
KILLED_WRITER_SCRIPT = """
import os, signal
from pathlib import Path
from yolo_jax.runtime.storage import atomic_write
with atomic_write(Path("out/a.mp4")) as video_path, atomic_write(Path("out/a.json")) as json_path:
    video_path.write_bytes(b"partial")
    json_path.write_bytes(b"partial")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def run_predict(model_file):
    return lambda *arguments: run_command("predict", f"--model={model_file}", *arguments)


def read_directory(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()
    }


def list_json_images(path):
    return [entry["image"] for entry in read_json(path)]


def test_predict_matches_library_in_every_format(detector, run_predict):
    paths = [write_smooth_image(f"in/{index}.png", (50 + 9 * index, 70), index) for index in range(3)]
    run_predict("in", "--json=a.json", "--csv=a.csv", "--yolo=in/labels")
    csv_rows = list(csv.DictReader(Path("a.csv").read_text("utf-8-sig").splitlines()))
    yolo_samples = audit_and_report(read_dataset_index("in").split("train")).samples
    for path, entry, sample in zip(paths, read_json("a.json"), yolo_samples, strict=True):
        expected = yj.predict(detector, yj.read_image(path))
        json_detection = entry["detections"][0]
        assert entry["image"] == str(path)
        assert json_detection["label"] == detector.class_names[expected.labels[0]]
        assert json_detection["score"] == pytest.approx(float(expected.scores[0]), abs=2e-3)
        csv_row = next(row for row in csv_rows if row["image"] == str(path))
        csv_box = [float(csv_row[column]) for column in ("x1", "y1", "x2", "y2")]
        for box in (json_detection["box"], sample.boxes[0], csv_box):
            np.testing.assert_allclose(box, expected.boxes[0], atol=0.1)


def test_predict_does_not_overwrite_unrelated_files(run_predict):
    paths = [write_smooth_image(name, seed=seed) for seed, name in enumerate(["a/x.jpg", "b/X.JPG", "a/x_2.jpg"])]
    original_bytes = [path.read_bytes() for path in paths]
    for _ in range(2):
        run_predict(paths[0], "b/*", "--output=a")
    assert [path.read_bytes() for path in paths] == original_bytes
    assert sorted(os.listdir("a")) == ["X_4.JPG", "x.jpg", "x_2.jpg", "x_3.jpg"]
    with pytest.raises(SystemExit, match="an input"):
        run_predict(paths[0], f"--json={paths[0]}")
    with pytest.raises(SystemExit, match="must be a directory"):
        run_predict(paths[0], f"--output={paths[2]}")


def test_predict_excludes_output_directory_from_inputs(run_predict):
    write_smooth_image("x.jpg")
    for _ in range(2):
        run_predict(".", "--stages")
    assert sorted(os.listdir("predictions")) == ["x.jpg", "x_stages.png"]


def test_predict_expands_home_directory(run_predict, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write_smooth_image("home/x.jpg")
    run_predict("~/x.jpg", "--output=~/out", "--json=~/a.json", "--yolo=~/labels")
    assert os.listdir() == ["home"]
    assert set(read_directory("home")) == {"x.jpg", "out/x.jpg", "a.json", "labels/classes.txt", "labels/x.txt"}


def test_predict_skips_image_with_too_many_tiles(run_predict, capsys):
    for name, size in (("a.jpg", (90, 60)), ("b.tif", (65_501, 4)), ("c.jpg", (90, 60))):
        write_smooth_image(f"in/{name}", size)
    with pytest.raises(SystemExit, match="1 file"):
        run_predict("in", "--json=a.json", "--output=out")
    assert list_json_images("a.json") == ["in/a.jpg", "in/c.jpg"]
    assert "b.tif is 65,501 x 4" in capsys.readouterr().err
    run_predict("in", "--tiles=1", "--output=out")
    assert yj.read_image("out/b.png").shape == (4, 65_501, 3)


@pytest.mark.parametrize("pattern", ["in", "in/*.jpg"])
def test_predict_reports_unreadable_files_and_continues(pattern, run_predict, capsys):
    write_smooth_image("in/a.jpg")
    write_file(Path("in/b\x1b[2J.jpg"), b"not an image")
    write_smooth_image("in/c.jpg")
    Path("in/dangling.jpg").symlink_to("absent.jpg")
    with pytest.raises(SystemExit, match="2 files could not be read"):
        run_predict(pattern, "--json=a.json")
    assert list_json_images("a.json") == ["in/a.jpg", "in/c.jpg"]
    stderr = capsys.readouterr().err
    assert "b\\x1b[2J.jpg" in stderr
    assert "dangling.jpg" in stderr


def test_predict_escapes_newlines_in_file_names(run_predict, capsys):
    write_smooth_image("in/a\nforged.jpg")
    write_file(Path("in/b\nforged.jpg"), b"not an image")
    write_file(Path("in/c.\nforged"), b"")
    with pytest.raises(SystemExit, match="1 file"):
        run_predict("in", "--output=out\nforged")
    with pytest.raises(SystemExit) as exit_info:
        run_predict("absent\nforged.jpg")
    output = "".join(capsys.readouterr()) + str(exit_info.value)
    assert output.count("\\nforged") == 5
    assert "\nforged" not in output


@pytest.mark.parametrize(
    "flag", ["--yolo=out", "--json=out/a.json", "--csv=out/a.csv", "--coco=out/a.json", "--output=out"]
)
def test_predict_on_full_disk_leaves_complete_files_and_reruns(flag, run_predict):
    write_smooth_image("in/a.jpg")
    write_video("in/b.mkv", create_frame=create_noise_frame)
    run_predict("in", flag)
    expected_files = read_directory(Path("out").rename("expected"))
    for max_bytes in sorted({min(map(len, expected_files.values())) - 1, max(map(len, expected_files.values())) - 1}):
        with limit_file_size(max_bytes), pytest.raises(SystemExit, match=r"^error: .*File too large"):
            run_predict("in", flag)
        assert read_directory("out").items() < expected_files.items()
    run_predict("in", flag)
    assert read_directory("out") == expected_files


def test_predict_removes_temporary_files_of_killed_process(run_predict):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT], check=False).returncode == -signal.SIGKILL
    run_predict(write_video("a.mkv"), "--output=out", "--json=out/a.json")
    assert sorted(os.listdir("out")) == ["a.json", "a.mp4"]


def test_predict_video_keeps_frame_timestamps(run_predict):
    timestamps = [index / 10 for index in range(40)]
    with open_video_writer(Path("clip.mp4"), (91, 60)) as write_frame:
        for index, seconds in enumerate(timestamps):
            write_frame(create_smooth_image((91, 60), index), seconds)
    run_predict("clip.mp4", "--output=out", "--json=a.json")
    assert [(entry["frame"], entry["seconds"]) for entry in read_json("a.json")] == list(enumerate(timestamps))
    assert [round(frame.seconds, 3) for frame in read_frames(Path("out/clip.mp4"))] == timestamps


def test_predict_video_keeps_duration_and_pixel_aspect(run_predict):
    run_predict(write_video("a.mkv", timestamps=[*range(9), 149], pixel_aspect=Fraction(4, 3)), "--output=out")
    with av.open("out/a.mp4") as container:
        assert container.duration / av.time_base == pytest.approx(6, abs=0.01)
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)


def test_predict_filters_classes_and_frames(detector, run_predict, capsys):
    unfiltered = next(yj.detect(detector, write_video("a.mp4")))
    name = unfiltered.names[-1]
    run_predict("a.mp4", f"--only={name.upper()}", "--every=5", "--max-detections=1", "--json=a.json")
    entries = read_json("a.json")
    assert [entry["frame"] for entry in entries] == [0, 5, 10]
    expected_score = unfiltered.scores[unfiltered.names == name][0]
    assert entries[0]["detections"][0]["score"] == pytest.approx(expected_score, abs=1e-4)
    assert f"a.mp4: 3 frames processed: {name} in 3 frames (1 per frame)" in capsys.readouterr().out
    with pytest.raises(yj.UserError, match="no class 'dgo'"):
        next(yj.detect(detector, "a.mp4", only=["dgo"]))


def test_predict_stream_writes_incrementally_and_stops_on_sigterm(run_predict, capsys, monkeypatch):
    draw_annotations = drawing.draw_annotations

    def draw_or_terminate(*args, **kwargs):
        if len(read_json("a.json")) >= 3:
            signal.raise_signal(signal.SIGTERM)
        return draw_annotations(*args, **kwargs)

    monkeypatch.setattr(drawing, "draw_annotations", draw_or_terminate)
    monkeypatch.setenv("no_proxy", "*")
    output_flags = ["--json=a.json", "--csv=a.csv", "--coco=coco.json", "--yolo=labels", "--output=out"]
    with start_server(HttpCameraHandler) as server:
        url = f"http://user:hunter2@{server.address}"
        run_predict(f"{url}/live?password=hunter2", *output_flags)
        entries = read_json("a.json")
        assert len(entries) == 3
        assert len(list(read_frames(Path("out/stream.mp4")))) == 3
        assert len(list(Path("labels").glob("stream_*"))) == 3
        with pytest.raises(SystemExit, match="None of the inputs"):
            run_predict(f"{url}/absent", "--json=a.json")
    assert read_json("a.json") == entries
    all_output = b"".join(name.encode() + content for name, content in read_directory(".").items())
    assert b"hunter2" not in all_output + "".join(capsys.readouterr()).encode()

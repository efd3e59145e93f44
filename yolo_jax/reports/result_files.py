"""Streaming writers for detections as JSON, CSV and COCO results.

Each is a context manager that yields a `ResultWriter`. Its file appears atomically on exit; with `live`, it is instead
written in place, and is complete after every result.
"""

import codecs
import contextlib
import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from yolo_jax.data.files import File
from yolo_jax.data.formats import coco_json
from yolo_jax.evaluation.coco import get_category_ids, xyxy_to_xywh
from yolo_jax.inference.result import Result
from yolo_jax.reports.output_signatures import COCO_RESULTS_HEADER
from yolo_jax.runtime.storage import atomic_write

STREAM_PATH = Path("stream")  # Replaces the input path in the names of a camera's or a stream's outputs.
CSV_COLUMNS = ("image", "frame", "label", "score", "x1", "y1", "x2", "y2")
ResultWriter = Callable[[Result], None]


def get_source_path(result: Result) -> Path:
    """Returns the path after which the outputs of `result` are named."""
    return result.path if isinstance(result.path, Path) else STREAM_PATH


@contextlib.contextmanager
def open_json_writer(path: Path, class_names: Sequence[str], live: bool) -> Iterator[ResultWriter]:
    """Writes a JSON list with one entry for each image or frame."""

    def write_result(result: Result) -> None:
        entry: dict[str, Any] = {"image": str(result.path)}
        if result.frame is not None:
            entry |= {"frame": result.frame, "seconds": round(result.seconds, 3)}
        entry["detections"] = [
            {"label": class_names[label], "score": score, "box": box} for label, score, box in _round_detections(result)
        ]
        append_items([entry])

    with _open_json_list(path, live) as append_items:
        yield write_result


@contextlib.contextmanager
def open_csv_writer(path: Path, class_names: Sequence[str], live: bool) -> Iterator[ResultWriter]:
    """Writes a table of `CSV_COLUMNS` with one row for each detection."""

    def write_result(result: Result) -> None:
        image_name = escape_spreadsheet_formula(str(result.path))
        rows = [
            [image_name, result.frame, escape_spreadsheet_formula(class_names[label]), score, *box]
            for label, score, box in _round_detections(result)
        ]
        append_bytes(_encode_csv_rows(rows))

    header = codecs.BOM_UTF8 + _encode_csv_rows([CSV_COLUMNS])  # Excel detects UTF-8 by the byte order mark.
    with _open_appendable_file(path, live, header) as append_bytes:
        yield write_result


@contextlib.contextmanager
def open_coco_writer(
    path: Path, class_names: Sequence[str], input_paths: Sequence[Path], annotations_path: Path | None, live: bool
) -> Iterator[ResultWriter]:
    """Writes COCO results with the ids of the COCO file `annotations_path`, or else with consecutive ids from 1."""
    image_ids: dict[Any, Any] = {input_path: image_id for image_id, input_path in enumerate(input_paths, 1)}
    category_ids: list[Any] = list(range(1, len(class_names) + 1))
    if annotations_path:
        image_ids, category_ids_by_name = coco_json.read_coco_ids(File.from_path(annotations_path), input_paths)
        category_ids = get_category_ids(class_names, category_ids_by_name)

    def write_result(result: Result) -> None:
        image_fields = {"image_id": image_ids[get_source_path(result)], "file_name": str(result.path)}
        if result.frame is not None:
            image_fields["frame"] = result.frame
        records = []
        for label, score, box in _round_detections(result):
            if category_ids[label] is not None:
                bbox = [round(value, 2) for value in xyxy_to_xywh(box)]
                records.append(image_fields | {"category_id": category_ids[label], "bbox": bbox, "score": score})
        append_items(records)

    with _open_json_list(path, live, COCO_RESULTS_HEADER) as append_items:
        yield write_result


def write_coco_results(path: Path, records: Sequence[dict[str, Any]]) -> None:
    """Writes a list of COCO results atomically, with the header that the overwrite guard recognizes."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(COCO_RESULTS_HEADER + b"\n" + json.dumps(records).encode().removeprefix(b"["))


def escape_spreadsheet_formula(text: str) -> str:
    """Returns `text` with a leading apostrophe if a spreadsheet would otherwise evaluate it as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text


def _round_detections(result: Result) -> Iterator[tuple[int, float, list[float]]]:
    return zip(result.labels.tolist(), result.scores.round(5).tolist(), result.boxes.round(2).tolist(), strict=True)


def _encode_csv_rows(rows: Iterable[Sequence[Any]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue().encode(errors="replace")


@contextlib.contextmanager
def _open_json_list(path: Path, live: bool, header: bytes = b"[") -> Iterator[Callable[[Iterable[Any]], None]]:
    separator = "\n"

    def append_items(items: Iterable[Any]) -> None:
        nonlocal separator
        text = ",\n".join(map(json.dumps, items))
        if text:
            append_bytes((separator + text).encode())
            separator = ",\n"

    with _open_appendable_file(path, live, header, footer=b"\n]\n") as append_bytes:
        yield append_items


@contextlib.contextmanager
def _open_appendable_file(
    path: Path, live: bool, header: bytes, footer: bytes = b""
) -> Iterator[Callable[[bytes], None]]:
    """Yields a function that inserts bytes before `footer`. A failed write, as on a full disk, is rolled back."""
    body_end = len(header)

    def append_bytes(data: bytes) -> None:
        nonlocal body_end
        try:
            _write_at(file, body_end, data + footer)
        except OSError as error:
            file.truncate(body_end + len(footer))
            _write_at(file, body_end, footer)
            raise OSError(error.errno, error.strerror, str(path)) from error
        body_end += len(data)

    with contextlib.ExitStack() as stack:
        temporary_path = stack.enter_context(atomic_write(path))
        temporary_path.write_bytes(header + footer)
        if live:
            stack.close()  # Publishes the empty file, which is then extended in place.
        with (path if live else temporary_path).open("r+b", buffering=0) as file:
            yield append_bytes


def _write_at(file: io.FileIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    while data:  # An unbuffered write may be partial.
        data = data[file.write(data) :]

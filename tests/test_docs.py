import re
import shutil
from pathlib import Path

import pytest

from tests.support.factories import create_synthetic_splits
from yolo_jax.cli.flags import parse_flags
from yolo_jax.cli.main import main
from yolo_jax.data.images import decode_image
from yolo_jax.reports.video_file import open_video_writer
from yolo_jax.training.config import load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_WITH_PYTHON = [page for page in PAGES if "```python" in page.read_text()]
COMMAND_PATTERN = r"(?:yolo-jax |python )(train|evaluate|predict|check|pretrain|export)(?:\.py)?([^#&\n]*)"


def read_code_blocks(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))


def list_anchors(page):
    """Returns the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES_WITH_PYTHON, ids=lambda page: page.name)
def test_python_examples_run(page, model_file, tmp_path, monkeypatch, request, scenes, one_device):
    code = read_code_blocks(page, "python")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/demo").mkdir(parents=True)
    shutil.copy(model_file, "runs/demo/model.safetensors")
    image = decode_image(create_synthetic_splits(val=1)[0].samples[0].image).pixels
    image.save("photo.jpg")
    with open_video_writer(Path("clip.mp4"), image.size) as write_frame:
        write_frame(image, 0)
        write_frame(image, 0.1)
    shutil.copytree(scenes, "my_dataset")
    if "yj.load()" in code:
        request.getfixturevalue("dinov2_file")
    for name in re.findall(r'"(detector\.\w+)"', code):
        main(["export", "--model=runs/demo", f"--output={name}"])

    namespace = {"__name__": "__main__"}
    exec(code, namespace)
    assert namespace.keys() & {"detections", "report"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_parse(page):
    script = read_code_blocks(page, "sh").replace("\\\n", " ")
    for command, arguments in re.findall(COMMAND_PATTERN, script):
        flags = parse_flags([command, *arguments.split()])
        assert flags.command == command
        if command in ("train", "pretrain"):
            load_config(Path(flags.config).stem, flags.overrides)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in list_anchors(target)


def test_deploying_page_states_jax_export_lifetime():
    assert "compatibility window" in (ROOT / "docs/deploying.md").read_text()

"""Datasets in tar archives."""

import io
import tarfile

import pytest

import yolo_jax as yj
from tests.support.factories import write_file
from tests.support.label_files import DOG_BOX, PNG, VOC_XML, parametrize_cases, write_files

LABEL = ("a.xml", VOC_XML.encode(), {})
IMAGE = ("a.png", PNG, {})
SECOND_LABEL = ("b.xml", VOC_XML.encode(), {})


def create_archive(*members):
    """Returns a tar archive. Each member is its name, its content, and further `TarInfo` attributes."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content, attributes in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            for attribute, value in attributes.items():
                setattr(member, attribute, value)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def read_archive(directory, content):
    return yj.open_dataset(write_file(directory / "data.tar", content)).split("train")


ARCHIVE = create_archive(LABEL, IMAGE, SECOND_LABEL)
LAST_HEADER_OFFSET = ARCHIVE.index(b"b.xml")
CORRUPT_ARCHIVES = {
    "header checksum": ARCHIVE.replace(b"b.xml", b"c.xml"),
    "truncated member": ARCHIVE[: LAST_HEADER_OFFSET - 600],
    "concatenated": create_archive(LABEL, IMAGE) + create_archive(SECOND_LABEL),
    **{
        f"last member's size is {size}": create_archive(
            LABEL, IMAGE, ("b.xml", LABEL[1], {"pax_headers": {"size": size}})
        )
        for size in ("-1536", "-1", "0", "20", "99999", "abc")
    },
}


@parametrize_cases("content", CORRUPT_ARCHIVES)
def test_open_dataset_rejects_corrupt_archive(tmp_path, content):
    with pytest.raises(yj.UserError, match="not a complete, uncompressed tar archive"):
        read_archive(tmp_path, content)


def test_open_dataset_reports_missing_end_marker(tmp_path, caplog):
    assert len(read_archive(tmp_path, ARCHIVE[:LAST_HEADER_OFFSET])) == 1
    assert "has no end marker" in caplog.text


@pytest.mark.parametrize("link_type", [tarfile.SYMTYPE, tarfile.LNKTYPE], ids=["symbolic", "hard"])
def test_archive_links_resolve_to_members(tmp_path, link_type):
    links = [(f"b{suffix}", b"", {"type": link_type, "linkname": f"a{suffix}"}) for suffix in (".png", ".xml")]
    split = read_archive(tmp_path, create_archive(LABEL, IMAGE, *links))
    assert [(sample.name, sample.boxes.tolist()) for sample in split.samples] == [("a", [DOG_BOX]), ("b", [DOG_BOX])]


def test_archive_link_does_not_reach_file_system(tmp_path):
    link = ("a.png", b"", {"type": tarfile.SYMTYPE, "linkname": str(write_file(tmp_path / "outside.png", PNG))})
    with pytest.raises(yj.UserError, match="is a link to"):
        read_archive(tmp_path, create_archive(LABEL, link))


def test_archive_member_outside_root_is_skipped(tmp_path, caplog):
    with pytest.raises(yj.UserError, match="which is missing"):
        read_archive(tmp_path, create_archive(LABEL, ("../a.png", PNG, {})))
    assert "../a.png" in caplog.text


def test_open_dataset_reports_member_that_two_archives_have(tmp_path, caplog):
    write_files(tmp_path, dict.fromkeys(["1.tar", "2.tar"], create_archive(LABEL, IMAGE)))
    assert len(yj.open_dataset(tmp_path).split("train")) == 1
    assert "2 x archive member replaced" in caplog.text

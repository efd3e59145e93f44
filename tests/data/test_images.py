import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

import yolo_jax as yj
from tests.support.factories import write_file
from yolo_jax.data import images
from yolo_jax.data.files import File

GRADIENT = Image.fromarray(np.tile(np.arange(0, 256, 4, np.uint8), (32, 1)))


def write_16_bit_png(path, values):
    """Writes gray [H, W] or color [H, W, 3] `values`. Pillow cannot write 16-bit color."""

    def encode_chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    height, width = values.shape[:2]
    header = struct.pack(">2I5B", width, height, 16, 2 if values.ndim == 3 else 0, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = map(encode_chunk, (b"IHDR" + header, b"IDAT" + rows, b"IEND"))
    return write_file(path, b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def create_thermal_frame(level):
    values = np.random.default_rng(0).normal(level, 20, (128, 160))
    values[40:60, 40:60] += 1500
    return values


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (GRADIENT, "gray.PNG"),
        (GRADIENT.convert("P"), "palette.gif"),
        (GRADIENT.convert("RGBA"), "alpha.png"),
        (GRADIENT.convert("LA"), "gray_alpha.png"),
        (GRADIENT.convert("CMYK"), "cmyk.JPG"),
        (Image.fromarray(np.asarray(GRADIENT).astype(np.uint16) * 257), "uint16.png"),
        (Image.fromarray(np.asarray(GRADIENT) / np.float32(255)), "float.tif"),
    ],
)
def test_read_image_converts_every_mode_to_rgb(tmp_path, image, name):
    image.save(tmp_path / name, quality=98)
    np.testing.assert_allclose(yj.read_image(tmp_path / name).astype(int), GRADIENT.convert("RGB"), atol=2)


def test_read_image_composites_transparency_over_white(tmp_path):
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert (yj.read_image(tmp_path / "a.png") == 255).all()


def test_decode_and_resize_downscales_large_jpeg_and_returns_original_size(tmp_path):
    GRADIENT.resize((1600, 1200)).save(tmp_path / "a.jpg")
    file = File.from_path(tmp_path / "a.jpg")
    pixels, size = images.decode_and_resize(file, 64, "antialiased")
    assert size == (1600, 1200)
    np.testing.assert_allclose(pixels.astype(int), images.resize_on_host(images.decode_image(file).pixels, 64), atol=2)


def test_read_image_names_missing_heic_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(yj.UserError, match="pip install pillow-heif"):
        yj.read_image(write_file(tmp_path / "a.HEIC", b"\0\0\0\x18ftypheic" + bytes(40)))


def test_read_image_accepts_only_slightly_truncated_jpeg(tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)).save(path)
    expected, data = yj.read_image(path), path.read_bytes()
    for missing_bytes in (1, 2, 30):
        np.testing.assert_array_equal(yj.read_image(write_file(path, data[:-missing_bytes]))[:79], expected[:79])
    with pytest.raises(yj.UserError, match="corrupt"):
        yj.read_image(write_file(path, data[: len(data) * 2 // 3]))


def test_read_image_tolerates_exif_tag_of_wrong_type(tmp_path):
    entries = struct.pack("<HHI4s", 274, 3, 1, b"\6") + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    GRADIENT.save(tmp_path / "a.jpg", exif=exif, dpi=(72, 72))
    assert yj.read_image(tmp_path / "a.jpg").shape == (64, 32, 3)


def test_read_image_leaves_pillow_pixel_limit_unchanged(tmp_path):
    GRADIENT.save(tmp_path / "a.png")
    program = (
        "import sys, PIL.Image, yolo_jax; PIL.Image.MAX_IMAGE_PIXELS = 12345; yolo_jax.read_image(sys.argv[1]); "
        "assert PIL.Image.MAX_IMAGE_PIXELS == 12345"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "a.png"], check=True)


def test_read_image_names_pillow_pixel_limit_when_exceeded(tmp_path, monkeypatch):
    GRADIENT.save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(yj.UserError, match=r"set PIL\.Image\.MAX_IMAGE_PIXELS = 250_000_000"):
        yj.read_image(tmp_path / "a.png")


@pytest.mark.parametrize("is_color", [False, True])
@pytest.mark.parametrize("height", [2, 9])
@pytest.mark.parametrize(("black_level", "step"), [(0, 4), (0, 16), (0, 64), (0, 257), (7300, 1)])
def test_read_image_stretches_partial_16_bit_range(tmp_path, is_color, height, black_level, step):
    expected = np.tile(np.arange(256)[:, None], (height, 1, 3))
    values = black_level + step * (expected if is_color else expected[..., 0])
    np.testing.assert_array_equal(yj.read_image(write_16_bit_png(tmp_path / "a.png", values)), expected)


@pytest.mark.parametrize("is_color", [False, True])
@pytest.mark.parametrize(("level", "outlier"), [(51500, 0), (2000, 65535)])
@pytest.mark.parametrize("defect", [np.s_[3, 3], np.s_[100], np.s_[:, 7], np.s_[::11, ::13], np.s_[3:6, 3:6]])
def test_read_image_ignores_outliers_in_16_bit_range(tmp_path, is_color, level, outlier, defect):
    values = create_thermal_frame(level)
    values = np.stack([values] * 3, axis=-1) if is_color else values
    expected = yj.read_image(write_16_bit_png(tmp_path / "a.png", values))
    values[defect] = outlier
    expected[defect] = outlier // 257
    np.testing.assert_allclose(
        yj.read_image(write_16_bit_png(tmp_path / "a.png", values)).astype(int), expected, atol=2
    )


@pytest.mark.parametrize(
    ("level", "outlier", "defect"),
    [
        pytest.param(1200, 0, np.s_[3, 3], id="dead_pixel_near_range"),
        pytest.param(2000, 4095, np.s_[3, 3], id="hot_pixel_of_12_bit_sensor"),
        pytest.param(30000, 0, np.s_[:2], id="adjacent_dead_rows"),
        pytest.param(30000, 0, np.s_[3:15, 3:15], id="dead_cluster"),
    ],
)
def test_read_image_ignores_stuck_pixels(tmp_path, level, outlier, defect):
    values = create_thermal_frame(level)
    expected = yj.read_image(write_16_bit_png(tmp_path / "a.png", values))
    values[defect] = outlier
    expected[defect] = 255 if outlier else 0
    actual = yj.read_image(write_16_bit_png(tmp_path / "a.png", values))
    np.testing.assert_allclose(actual.astype(int), expected, atol=2)


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -9999])
def test_read_image_ignores_outliers_in_float_range(tmp_path, outlier):
    values = create_thermal_frame(30000).astype(np.float32)
    values[3, 3] = outlier
    Image.fromarray(values).save(tmp_path / "a.tif")
    pixels = yj.read_image(tmp_path / "a.tif")
    assert pixels[40:60, 40:60].mean() - pixels[80:].mean() > 220


def test_read_image_keeps_zero_valued_object_on_constant_background(tmp_path):
    values = np.full((128, 160), 3000)
    values[40:52, 40:52] = 0
    pixels = yj.read_image(write_16_bit_png(tmp_path / "a.png", values))
    np.testing.assert_array_equal(pixels[..., 0], 255 * (values > 0))


@pytest.mark.parametrize("noise", [0, 20])
def test_read_image_keeps_tiny_object_visible_in_16_bit_frame(tmp_path, noise):
    values = np.random.default_rng(0).normal(7000, noise, (256, 320))
    values[40:44, 40:44] += 1500
    pixels = yj.read_image(write_16_bit_png(tmp_path / "a.png", values))
    assert pixels[40:44, 40:44].min() == 255
    assert np.median(pixels) < 140

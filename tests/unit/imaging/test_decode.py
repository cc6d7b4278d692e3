import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from hffsl.config.io import load_preset
from hffsl.imaging.decode import (
    OversizedImageError,
    Preprocessing,
    UnreadableImageError,
    count_pixels,
)
from tests.support.images import encode_image, make_drawing

PREPROCESSING = Preprocessing(32, color=True, fit="pad")
IMAGE = make_drawing("image", 0).resize((192, 128))
PILLOW_LIMITS = [Image.MAX_IMAGE_PIXELS, None, 1000]

pillow_heif.register_heif_opener()  # For the encoding of the test images.


def assert_decodes_to(source, expected_image, tolerance=2.0):
    """Assert that the mean absolute pixel difference is at most `tolerance`."""
    difference = PREPROCESSING.decode(source).astype(float) - PREPROCESSING.decode(expected_image)
    assert np.abs(difference).mean() <= tolerance


@pytest.mark.parametrize(
    "image_format", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF"]
)
def test_decode_reads_each_format(image_format):
    assert_decodes_to(encode_image(IMAGE.convert("RGB"), image_format), IMAGE)


@pytest.mark.parametrize(("mode", "image_format"), [("CMYK", "JPEG"), ("P", "PNG"), ("LA", "PNG")])
def test_decode_reads_each_mode(mode, image_format):
    assert_decodes_to(encode_image(IMAGE.convert(mode), image_format), IMAGE)


def test_decode_resamples_1_bit_image_as_grayscale():
    binary_image = IMAGE.convert("1", dither=Image.Dither.NONE)
    assert_decodes_to(encode_image(binary_image), binary_image.convert("L"), tolerance=0)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_decode_rescales_16_bit_image_without_clipping(image_format):
    image_8_bit = IMAGE.point(lambda value: value // 2 + 20)
    image_16_bit = Image.fromarray(np.asarray(image_8_bit).astype(np.uint16) * 257)
    assert_decodes_to(encode_image(image_16_bit, image_format), image_8_bit, tolerance=0)


@pytest.mark.parametrize(
    ("dtype", "max_value"), [("f4", 1), ("f4", 255), ("i4", 255), ("i4", 65535)]
)
def test_decode_infers_value_range_of_32_bit_image(dtype, max_value):
    image_32_bit = Image.fromarray((np.asarray(IMAGE) * (max_value / 255)).astype(dtype))
    assert_decodes_to(encode_image(image_32_bit, "TIFF"), IMAGE, tolerance=0)


def test_decode_composites_alpha_over_white():
    foreground = Image.new("RGBA", IMAGE.size, "black")
    foreground.putalpha(ImageOps.invert(IMAGE))
    assert_decodes_to(encode_image(foreground), IMAGE, tolerance=0.1)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_decode_applies_exif_orientation(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = IMAGE.convert("RGB").transpose(Image.Transpose.ROTATE_90)
    assert_decodes_to(encode_image(rotated, image_format, exif=exif.tobytes()), IMAGE)


@pytest.mark.parametrize("orientation", range(10))
def test_decode_matches_exif_transpose_for_each_orientation(orientation):
    image = IMAGE.copy()
    image.getexif()[ExifTags.Base.Orientation] = orientation
    content = encode_image(image, exif=image.getexif())
    assert_decodes_to(content, ImageOps.exif_transpose(image), tolerance=0)


def test_decode_applies_orientation_of_tiff_given_by_path(tmp_path):
    rotated = IMAGE.transpose(Image.Transpose.ROTATE_90)
    rotated.save(tmp_path / "a.tif", tiffinfo={ExifTags.Base.Orientation: 6})
    assert_decodes_to(tmp_path / "a.tif", IMAGE, tolerance=0)


def test_decode_tolerates_malformed_exif():
    # Tag 271 (Make) has type FLOAT instead of ASCII. Tag 274 (Orientation) is valid.
    tags = struct.pack(">HHIf", 271, 11, 1, 1.5) + struct.pack(">HHIHH", 274, 3, 1, 3, 0)
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + tags + bytes(4)
    assert_decodes_to(encode_image(IMAGE.rotate(180), "JPEG", exif=exif), IMAGE)
    assert_decodes_to(encode_image(IMAGE, "PNG", exif=b"Exif\0\0garbage!"), IMAGE)


def test_decode_applies_valid_icc_profile_and_ignores_corrupt_profile():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    bgr = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    red, blue = (ImageOps.colorize(IMAGE, "black", color) for color in ("red", "blue"))
    assert_decodes_to(encode_image(red, icc_profile=bgr), blue)
    assert_decodes_to(encode_image(red, icc_profile=b"nonsense"), red)


@pytest.mark.parametrize("resize_mode", ["pad", "crop", "stretch"])
@pytest.mark.parametrize("size", [(2, 1), (3000, 2), (5, 700)])
def test_decode_resizes_any_aspect_ratio_to_square(resize_mode, size):
    image = Image.new("L", size, 90)
    image.putpixel((0, 0), 91)
    pixels = Preprocessing(32, color=False, fit=resize_mode).decode(image)
    assert pixels.shape == (32, 32, 1)
    assert np.isin(pixels, (90, 91)).all()


@pytest.mark.parametrize(
    ("size", "offset"),
    [((144, 48), (0, 0)), ((192, 48), (144, 0)), ((48, 144), (0, 0)), ((48, 192), (0, 144))],
)
def test_photos_preset_keeps_object_at_edge_of_elongated_image(size, offset):
    canvas = Image.new("L", size, 255)
    canvas.paste(make_drawing("object", 0), offset)
    assert Preprocessing(**load_preset("photos").image.model_dump()).decode(canvas).min() == 0
    assert Preprocessing(224, color=True, fit="crop").decode(canvas).min() == 255


@pytest.mark.parametrize("side", [100, 224, 1001])
def test_photos_preset_decodes_square_image_like_center_crop(side):
    content = encode_image(IMAGE.resize((side, side)), "JPEG")
    pixels = Preprocessing(**load_preset("photos").image.model_dump()).decode(content)
    assert (pixels == Preprocessing(224, color=True, fit="crop").decode(content)).all()


@pytest.mark.parametrize("fit", ["pad", "stretch", "ink+pad"])
@pytest.mark.parametrize("color", [False, True])
@pytest.mark.parametrize(
    ("mode", "size", "value", "image_format"),
    [
        ("L", (1, 1), 200, "PNG"),
        ("L", (5000, 1), 0, "PNG"),
        ("1", (50, 30), 1, "PNG"),
        ("RGB", (50, 30), (200, 30, 90), "JPEG"),
        ("RGBA", (50, 30), (0, 0, 0, 0), "PNG"),
        ("I;16", (50, 30), 1000, "PNG"),
        ("F", (50, 30), -3.5, "TIFF"),
        ("F", (50, 30), float("nan"), "TIFF"),
        ("F", (50, 30), float("inf"), "TIFF"),
    ],
)
def test_decode_rejects_constant_image(mode, size, value, image_format, color, fit):
    content = encode_image(Image.new(mode, size, value), image_format)
    with pytest.raises(UnreadableImageError, match=r"^cat\.png: constant image: every pixel is"):
        Preprocessing(32, color, fit).decode(content, "cat.png")


def test_decode_scales_boolean_mask_in_8_bit_file():
    drawing = make_drawing("mask", 0)
    assert_decodes_to(encode_image(drawing.point(lambda value: value // 255)), drawing, tolerance=0)


def test_decode_of_large_jpeg_matches_full_resolution_image():
    photo = IMAGE.convert("RGB").resize((4000, 3000))
    assert_decodes_to(encode_image(photo, "JPEG"), photo, tolerance=1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty file"),
        (b"some text", "not a readable image"),
        (encode_image(IMAGE)[:-200], "corrupt image"),
        (encode_image(IMAGE, "JPEG")[:-500], "corrupt image"),
    ],
    ids=["empty", "text", "truncated-png", "truncated-jpeg"],
)
def test_decode_error_has_file_name_and_cause(content, cause):
    with pytest.raises(UnreadableImageError, match=f"^cat.png: {cause}"):
        PREPROCESSING.decode(content, "cat.png")


def make_png_header(width, height):
    """Return a PNG file that declares `width` x `height` pixels, and has almost no pixel data."""
    content = bytearray(encode_image(Image.new("1", (1, 1))))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("pillow_limit", PILLOW_LIMITS)
@pytest.mark.parametrize("size", [(17900, 10000), (16320, 12240), (20000, 10000)])
def test_decode_accepts_header_up_to_200_megapixels(size, pillow_limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    monkeypatch.setattr(Preprocessing, "_preprocess", lambda _, image, __: image.size)
    content = make_png_header(*size)
    assert PREPROCESSING.decode(content) == size
    assert count_pixels(io.BytesIO(content)) == size[0] * size[1]
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("pillow_limit", PILLOW_LIMITS)
@pytest.mark.parametrize("size", [(20001, 10000), (50000, 50000)])
def test_decode_rejects_header_above_200_megapixels(size, pillow_limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    monkeypatch.setattr(Preprocessing, "_preprocess", lambda *_: pytest.fail("header accepted"))
    content = make_png_header(*size)
    with pytest.raises(OversizedImageError, match="200 megapixels"):
        PREPROCESSING.decode(content)
    assert count_pixels(io.BytesIO(content)) > 200_000_000
    assert pillow_limit == Image.MAX_IMAGE_PIXELS

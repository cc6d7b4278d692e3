"""Files that Pillow rejects, misreads or truncates decode like their 8-bit form."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from hffsl.imaging.decode import (
    OversizedImageError,
    Preprocessing,
    UnreadableImageError,
    count_pixels,
)
from tests.support.images import make_drawing

PREPROCESSING = Preprocessing(48, color=True, fit="pad")
DRAWING = make_drawing("a", 0).crop((0, 0, 48, 40))
GRAY = np.asarray(DRAWING)
RGB = np.asarray(ImageOps.colorize(DRAWING, (0, 40, 160), (255, 230, 200)))


def encode_tiff(samples, **options):
    file = io.BytesIO()
    photometric = "rgb" if samples.ndim == 3 else "minisblack"
    tifffile.imwrite(file, samples, **{"photometric": photometric} | options)
    return file.getvalue()


def scale_to_range(pixels, dtype, black, white):
    values = black + (white - black) * (pixels / 255)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def assert_decodes_to(content, pixels, tolerance=0):
    expected = PREPROCESSING.decode(Image.fromarray(pixels)).astype(int)
    assert np.abs(PREPROCESSING.decode(content) - expected).max() <= tolerance


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, encode_tiff])
@pytest.mark.parametrize("pixels", [GRAY, RGB], ids=["gray", "rgb"])
@pytest.mark.parametrize("value_range", [(0, 1023), (0, 4095), (0, 16383), (50000, 50255)])
def test_decode_restores_partial_range_of_16_bit_file(value_range, pixels, encode):
    assert_decodes_to(bytes(encode(scale_to_range(pixels, "u2", *value_range))), pixels)


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, encode_tiff])
@pytest.mark.parametrize(
    "samples", [RGB.astype("u2") * 256 + 200, RGB.astype("u2") // 8 * 257], ids=["full", "dark"]
)
def test_decode_keeps_high_bytes_of_full_range_16_bit_color(samples, encode):
    assert_decodes_to(bytes(encode(samples)), (samples >> 8).astype("u1"))


@pytest.mark.parametrize("pixels", [GRAY, RGB], ids=["gray", "rgb"])
@pytest.mark.parametrize("max_alpha", [4095, 65535])
def test_decode_applies_alpha_of_12_bit_png(pixels, max_alpha):
    samples = np.dstack(
        [scale_to_range(pixels, "u2", 0, 4095), np.full_like(GRAY, max_alpha, "u2")]
    )
    expected = pixels.copy()
    samples[:20, :, -1], expected[:20] = 0, 255
    assert_decodes_to(bytes(imagecodecs.png_encode(samples)), expected)


@pytest.mark.parametrize("pixels", [GRAY, RGB], ids=["gray", "rgb"])
@pytest.mark.parametrize("byteorder", ["<", ">"])
@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("f2", 0, 1),
        ("f4", 0, 1),
        ("f4", -20, -3),
        ("f8", 0, 255),
        ("i1", -128, 127),
        ("i2", -1000, 60),
        ("u4", 0, 2**32 - 1),
    ],
)
def test_decode_reads_each_tiff_sample_type(dtype, black, white, byteorder, pixels):
    samples = scale_to_range(pixels, dtype, black, white)
    assert_decodes_to(encode_tiff(samples, byteorder=byteorder, compression="zlib"), pixels)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "lzw", "predictor": True},
        {"tile": (16, 16), "compression": "zstd"},
        {"bigtiff": True},
        {"photometric": "minisblack", "planarconfig": "contig"},
    ],
)
def test_decode_reads_each_layout_of_float_rgb_tiff(options):
    content = encode_tiff(scale_to_range(RGB, "f4", 0, 1), **options)
    assert_decodes_to(content, RGB)
    assert count_pixels(io.BytesIO(content)) == GRAY.size


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("u2", 4095), ("u2", 65535)])
def test_decode_reads_planar_tiff(dtype, white):
    planes = np.moveaxis(scale_to_range(RGB, dtype, 0, white), 2, 0)
    assert_decodes_to(encode_tiff(planes, planarconfig="separate"), RGB)


@pytest.mark.parametrize("alpha_type", ["assocalpha", "unassalpha"])
def test_decode_applies_alpha_of_float_tiff(alpha_type):
    samples = np.dstack([RGB / 255, np.ones(GRAY.shape)]).astype("f4")
    samples[:20, :, 3] = 0.2
    expected = (255 * samples).round().astype("u1")
    if alpha_type == "assocalpha":
        samples[:20, :, :3] *= 0.2
    assert_decodes_to(encode_tiff(samples, extrasamples=[alpha_type]), expected)


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("u2", 4095)])
def test_decode_applies_orientation_of_high_depth_tiff(dtype, white):
    samples = np.rot90(scale_to_range(RGB, dtype, 0, white))
    tag = (ExifTags.Base.Orientation, "H", 1, 6)
    assert_decodes_to(encode_tiff(samples, extratags=[tag]), RGB)


def overwrite_size(content, side):
    file = io.BytesIO(content)
    with tifffile.TiffFile(file) as tiff:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages.first.tags[name].overwrite(side)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_decode_rejects_oversized_float_tiff_by_its_header():
    content = encode_tiff(RGB.astype("f8"))
    with pytest.raises(OversizedImageError, match="200 megapixels"):
        PREPROCESSING.decode(overwrite_size(content, 15000))
    with pytest.raises(UnreadableImageError, match=r"^image: 2,400,000,000 bytes .* 1 GiB"):
        PREPROCESSING.decode(overwrite_size(content, 10000))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF data")
@pytest.mark.parametrize("length", [4, 8, 60, 200, 1000])
def test_decode_rejects_truncated_float_tiff(length):
    content = encode_tiff(RGB.astype("f4"))[:length]
    with pytest.raises(UnreadableImageError, match=r"^a\.tif: (corrupt|not a readable) image"):
        PREPROCESSING.decode(content, "a.tif")
    assert count_pixels(io.BytesIO(content)) in (0, GRAY.size)

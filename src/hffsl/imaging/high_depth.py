"""Read the TIFF and PNG files whose samples Pillow rejects, misreads or truncates to 8 bits.

Few datasets have such files, so tifffile and imagecodecs are imported on first use.
"""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    PLANAR_CONFIGURATION,
    PREFIXES,
    SAMPLEFORMAT,
    TiffImageFile,
)

from hffsl.imaging.intensity import (
    MIN_16_BIT_PEAK,
    MIN_STANDARD_LEVELS,
    UINT16_RANGE,
    Samples,
    convert_to_8_bits,
    select_range,
)

if TYPE_CHECKING:
    from tifffile import TiffPage

MAX_SAMPLE_BYTES = 2**30
# None, LZW, Deflate, PackBits, old-style Deflate, LZMA and Zstandard.
TIFF_COMPRESSIONS = (1, 5, 8, 32773, 32946, 34925, 50000)
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2
PREMULTIPLIED_ALPHA, STRAIGHT_ALPHA = 1, 2


def restore_samples(image: Image.Image, file: IO[bytes]) -> Image.Image:
    """Return the unloaded `image` of `file`, or a second reading if Pillow's would lose content."""
    with suppress(UnidentifiedImageError):
        if isinstance(image, TiffImageFile) and _is_misread(image):
            return read_tiff(file)
        if _is_truncated_to_8_bits(image):
            return _read_16_bit_color(image, file)
    return image


def count_tiff_pixels(file: IO[bytes]) -> int:
    """Return the pixel count in the header of `file`, or 0 if `read_tiff` does not support it."""
    with suppress(OSError, ValueError), _open_tiff(file) as page:
        return page.imagewidth * page.imagelength
    return 0


def read_tiff(file: IO[bytes]) -> Image.Image:
    """Return the first page of a grayscale or RGB TIFF `file` of any sample type, in 8 bits."""
    with _open_tiff(file) as page:
        return _convert_tiff(page, _read_tiff_samples(page))


def _is_misread(image: TiffImageFile) -> bool:
    """Pillow confuses the sign of int8 and uint32, and ignores some byte orders and planes."""
    tags = image.tag_v2
    bits, sample_format = (tags.get(tag, (1,))[0] for tag in (BITSPERSAMPLE, SAMPLEFORMAT))
    is_planar = bits > 8 and tags.get(PLANAR_CONFIGURATION) == 2 and len(image.getbands()) > 1
    is_big_endian = image.mode in ("I", "F") and tags.prefix == b"MM"
    return is_planar or is_big_endian or (bits, sample_format) in ((8, 2), (32, 1))


def _is_truncated_to_8_bits(image: Image.Image) -> bool:
    """Return whether `image` has 16-bit color, and its high bytes show little contrast."""
    if image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA"):
        return False
    if not any(";16" in str(tile.args) for tile in getattr(image, "tile", ())):
        return False
    colors = np.asarray(image.resize((32, 32), Image.Resampling.NEAREST))[..., :3]
    return bool(colors.max() < MIN_16_BIT_PEAK // 256 or np.ptp(colors) < MIN_STANDARD_LEVELS)


def _read_16_bit_color(image: Image.Image, file: IO[bytes]) -> Image.Image:
    if image.format == "TIFF":
        with _open_tiff(file) as page:
            samples = _read_tiff_samples(page)
            return image if _has_full_range(samples) else _convert_tiff(page, samples)
    from imagecodecs import png_decode

    file.seek(0)
    samples = png_decode(file.read())
    if _has_full_range(samples):
        return image
    restored = _convert_channels(samples, STRAIGHT_ALPHA if samples.shape[2] in (2, 4) else 0)
    restored.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return restored


def _has_full_range(samples: Samples) -> bool:
    return select_range(_get_colors(samples)) == UINT16_RANGE


def _get_colors(samples: Samples) -> Samples:
    return samples[..., : 3 if samples.shape[2] >= 3 else 1]


def _convert_channels(samples: Samples, alpha_type: int) -> Image.Image:
    """Convert (H, W, 1 to 4) `samples`. An `alpha_type` of 0 ignores a second or fourth channel."""
    colors, opacity = _get_colors(samples), None
    if alpha_type and samples.shape[2] in (2, 4):
        alpha = np.nan_to_num(samples[..., -1].astype(np.float32), posinf=0).clip(0)
        opacity = alpha / (alpha.max() or 1)
        if alpha_type == PREMULTIPLIED_ALPHA:
            colors = (colors / np.where(opacity, opacity, 1)[..., None]).astype(samples.dtype)
    return convert_to_8_bits(colors, opacity)


@contextmanager
def _open_tiff(file: IO[bytes]) -> Iterator["TiffPage"]:
    """Yield the first page of `file`, or raise UnidentifiedImageError if it is not supported."""
    file.seek(0)
    if file.read(4) not in PREFIXES:
        raise UnidentifiedImageError
    from tifffile import TiffFile

    file.seek(0)
    try:
        with TiffFile(file, name="image") as tiff:
            page = tiff.pages.first
            if (
                page.photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB)
                or page.compression not in TIFF_COMPRESSIONS
                or page.samplesperpixel > 4
                or page.imagedepth > 1
                or page.dtype is None
                or page.dtype.kind not in "uif"
                or not page.size
            ):
                raise UnidentifiedImageError
            yield page
    except (LookupError, ArithmeticError, AttributeError, TypeError, struct.error) as error:
        raise ValueError(f"invalid TIFF tags: {error}") from error


def _read_tiff_samples(page: "TiffPage") -> Samples:
    """Return the (H, W, channels) samples of `page`."""
    byte_count = max(page.nbytes, math.prod(page.chunks) * page.bitspersample // 8)
    if byte_count > MAX_SAMPLE_BYTES:
        # `wrap_decode_errors` reports the `strerror` of an OSError as the cause.
        raise OSError(None, f"{byte_count:,} bytes of samples, over the limit of 1 GiB")
    planes = page.asarray(squeeze=False, maxworkers=1)  # (planes, 1, H, W, channels per plane)
    return np.moveaxis(planes[:, 0], 0, 2).reshape(page.imagelength, page.imagewidth, -1)


def _convert_tiff(page: "TiffPage", samples: Samples) -> Image.Image:
    image = _convert_channels(samples, page.extrasamples[-1] if page.extrasamples else 0)
    if page.photometric == WHITE_IS_ZERO and image.mode == "L":
        image = image.point(range(255, -1, -1))
    if image.mode in ("RGB", "RGBA"):
        image.info["icc_profile"] = page.iccprofile
    image.getexif()[ExifTags.Base.Orientation] = page.tags.valueof(ExifTags.Base.Orientation, 1)
    return image

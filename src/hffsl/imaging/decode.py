"""The image decoder, which training, evaluation and prediction all use."""

import io
import os
import struct
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from typing import IO, Any, Literal, Self

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from hffsl.errors import HffslError
from hffsl.imaging.background import normalize_background
from hffsl.imaging.foreground import crop_to_foreground
from hffsl.imaging.high_depth import count_tiff_pixels, read_tiff, restore_samples
from hffsl.imaging.intensity import convert_to_8_bits
from hffsl.imaging.transparency import remove_transparency

type ImageInput = str | os.PathLike[str] | bytes | Image.Image
type Pixels = NDArray[np.uint8]

MAX_PIXELS = 200_000_000
# Pillow would also try formats that start other programs, such as EPS.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".avif", ".heic", ".heif"),
)
ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow's plugins report a corrupt file with any of these.
DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error)

_register_heif_opener = cache(pillow_heif.register_heif_opener)
_pillow_limit_lock = threading.Lock()


class UnreadableImageError(HffslError):
    """The input is not a complete image."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"{name}: {cause}")
        self.cause = cause


class OversizedImageError(UnreadableImageError):
    """The image exceeds a size limit."""


@dataclass(frozen=True)
class Preprocessing:
    """The `image` section of params.yaml. The field names are stored in model.json."""

    size: int
    color: bool
    fit: Literal["pad", "crop", "stretch", "ink", "ink+pad"]
    normalize_background: bool = True
    """Not a setting: true for a `fit` with `ink`, except in a model that was trained without it."""

    def __post_init__(self) -> None:
        if "ink" not in self.resize_modes:
            object.__setattr__(self, "normalize_background", False)

    @classmethod
    def from_manifest(cls, fields: Mapping[str, Any]) -> Self:
        """Return the preprocessing that `fields`, the `preprocessing` of a model.json, describe."""
        return cls(**{"normalize_background": False, **fields})

    def to_manifest(self) -> dict[str, Any]:
        """The inverse of `from_manifest`. It omits what release 0.1.0 lacks, if that is unused."""
        fields = asdict(self)
        if not self.normalize_background:
            del fields["normalize_background"]
        return fields

    @property
    def resize_modes(self) -> list[str]:
        """The results of these modes are concatenated along the channel axis."""
        return self.fit.split("+")

    @property
    def channels(self) -> int:
        """The channel count of one resize mode."""
        return 3 if self.color else 1

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, self.channels * len(self.resize_modes)

    @property
    def _working_size(self) -> int:
        """The foreground may be a small part of the image, so `ink` needs more resolution."""
        return (16 if "ink" in self.resize_modes else 2) * self.size

    def decode(self, source: ImageInput, name: str = "image") -> Pixels:
        """Return the pixels of `source`, with `self.shape`. Errors quote `name`."""
        with wrap_decode_errors(name):
            if isinstance(source, Image.Image):
                return self._preprocess(source, name)
            if source == b"":
                raise UnreadableImageError(name, "empty file")
            # Given a path, Pillow memory-maps an uncompressed TIFF, and misreads a rotated one.
            file = io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")  # noqa: PTH123, SIM115
            with file:
                return self._decode_file(file, name)

    def try_decode(self, source: ImageInput, name: str = "image") -> Pixels | UnreadableImageError:
        """Like `decode`, but return the error for an unreadable `source`."""
        try:
            return self.decode(source, name)
        except UnreadableImageError as error:
            # A new instance, since the traceback references the full-size image.
            return type(error)(name, error.cause)

    def _decode_file(self, file: IO[bytes], name: str) -> Pixels:
        with suppress(UnidentifiedImageError), _open_image(file) as image:
            # A large JPEG is decoded at a reduced size, which is many times faster.
            image.draft(None, (self._working_size, self._working_size))
            return self._preprocess(restore_samples(image, file), name)
        if count_tiff_pixels(file) > MAX_PIXELS:
            raise Image.DecompressionBombError
        return self._preprocess(read_tiff(file), name)

    def _preprocess(self, image: Image.Image, name: str) -> Pixels:
        image = drawing = normalize_image(image)
        if self.normalize_background:
            drawing = normalize_background(image, self._working_size, self.color)
        pixels = np.concatenate([self._make_square(drawing, mode) for mode in self.resize_modes], 2)
        # One row of the result usually rules this out, without a pass over the full-size image.
        row = pixels[self.size // 2]
        if row.tobytes() == row[0].tobytes() * self.size and (colors := image.getcolors(1)):
            raise UnreadableImageError(name, f"constant image: every pixel is {colors[0][1]}")
        return pixels

    def _make_square(self, image: Image.Image, mode: str) -> Pixels:
        resized = _convert_to_srgb(self._resize(image, mode), image.info.get("icc_profile"))
        if resized.mode != (color_mode := "RGB" if self.color else "L"):
            resized = resized.convert(color_mode)
        pixels = np.asarray(resized).reshape(resized.height, resized.width, -1)
        if resized.size == (self.size, self.size):
            return pixels
        # Edge padding continues the background, whatever its color.
        gaps = (self.size - resized.height, self.size - resized.width, 0)
        return np.pad(pixels, [(gap // 2, gap - gap // 2) for gap in gaps], mode="edge")

    def _resize(self, image: Image.Image, mode: str) -> Image.Image:
        if mode == "ink":
            return crop_to_foreground(image, self.size)
        width, height = image.size
        size = (self.size, self.size)
        box: tuple[float, float, float, float] = (0, 0, width, height)
        if mode == "pad":
            scale = self.size / max(width, height)
            size = (max(1, round(width * scale)), max(1, round(height * scale)))
        elif mode == "crop":
            side = min(width, height)
            box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
        return image.resize(size, Image.Resampling.BICUBIC, box, reducing_gap=3)


def count_pixels(file: IO[bytes]) -> int:
    """Return the pixel count in the header of `file`, or 0 if it is not an image."""
    try:
        with _open_image(file) as image:
            return image.width * image.height
    except Image.DecompressionBombError:
        return MAX_PIXELS + 1
    except UnidentifiedImageError:
        return count_tiff_pixels(file)
    except DECODE_ERRORS:
        return 0
    finally:
        file.seek(0)


@contextmanager
def wrap_decode_errors(name: str) -> Iterator[None]:
    """Convert the errors of Pillow and of file access to an UnreadableImageError for `name`."""
    try:
        yield
    except Image.DecompressionBombError as error:
        cause = f"over the limit of {MAX_PIXELS // 10**6} megapixels"
        raise OversizedImageError(name, cause) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError(name, "not a readable image") from error
    except DECODE_ERRORS as error:
        cause = getattr(error, "strerror", None) or f"corrupt image ({error})"
        raise UnreadableImageError(name, cause) from error


def normalize_image(image: Image.Image) -> Image.Image:
    """Return `image` in its EXIF orientation, opaque, and with 8-bit L, RGB or CMYK channels."""
    image.load()  # This applies the orientation of a TIFF.
    # Pillow's `exif_transpose` also rewrites the other tags, and fails if one is malformed.
    with suppress(*DECODE_ERRORS):
        if (tag := image.getexif().get(ExifTags.Base.Orientation, 1)) in ORIENTATIONS:
            image = image.transpose(ORIENTATIONS[tag])
    if image.mode.startswith("I;16") or image.mode in ("I", "F"):
        # Pillow's own conversion clips these values instead of scaling them.
        image = convert_to_8_bits(np.asarray(image)[..., None])
    elif image.mode == "L" and image.getpixel((0, 0)) in (0, 1) and image.getextrema() == (0, 1):
        image = image.point([0] + [255] * 255)  # A Boolean mask that was saved as bytes.
    if image.has_transparency_data:
        return remove_transparency(image)
    if image.mode in ("L", "RGB", "CMYK"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


@contextmanager
def _open_image(file: IO[bytes]) -> Iterator[Image.Image]:
    """Open `file` with the limit MAX_PIXELS, whatever limit the application has set in Pillow."""
    _register_heif_opener()
    with ExitStack() as stack:
        try:
            image = Image.open(file, formats=FORMATS)
        except Image.DecompressionBombError:
            # Pillow has only a global limit, and its default rejects 200-megapixel phone photos.
            stack.enter_context(_pillow_limit_lock)
            stack.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
            Image.MAX_IMAGE_PIXELS = MAX_PIXELS
            image = Image.open(file, formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


def _convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        # Viewers ignore a profile that is corrupt or does not match the image's mode.
        with suppress(ImageCms.PyCMSError):
            source, target = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    return image

"""The image types that the Python API accepts, converted to what the decoder reads."""

import io
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple, cast

import numpy as np
from PIL import Image

from hffsl.data.archives import escape_file_name, get_archive_stem
from hffsl.data.discovery import ImageFile, walk_images
from hffsl.errors import HffslError
from hffsl.imaging import decode
from hffsl.imaging.decode import ImageInput, Pixels, UnreadableImageError, wrap_decode_errors
from hffsl.utils.hashing import get_file_signature

type Images = ImageInput | IO[bytes] | Pixels | Iterable[ImageInput | IO[bytes] | Pixels]
"""One image or several. A path may also name a directory or an archive of images."""

# Python decodes a file name that is not UTF-8 to these.
SURROGATE = re.compile("[\ud800-\udfff]")


class NamedImage(NamedTuple):
    name: str
    """For error messages."""
    image: ImageInput | UnreadableImageError
    byte_count: int = 0
    """The size as a file, which is estimated for a PIL image."""
    file: str | None = None

    def to_file(self, label: str) -> ImageFile:
        """Return the image as a file of the novel class `label`."""
        name, image = escape_file_name(self.file or f"{label}/{self.name}"), self.image
        if isinstance(image, UnreadableImageError):
            raise HffslError(f"class {label!r}: {image}")
        with wrap_decode_errors(name):
            if isinstance(image, Image.Image):
                image, buffer = decode.normalize_image(image), io.BytesIO()
                profile = image.info.get("icc_profile")
                image.save(buffer, "TIFF", compression="raw", icc_profile=profile)
                image = buffer.getvalue()
            content = image if isinstance(image, bytes) else Path(image).read_bytes()
        return ImageFile(name, ("novel", label), content)


def read_images(images: Images) -> Iterator[NamedImage]:
    """Yield each image of `images`. Directories and archives are expanded in a fixed order."""
    items = cast("Iterable[object]", [images] if _is_single(images) else images)
    for index, item in enumerate(items):
        image = read_image(index, item)
        if image.file and (Path(image.file).is_dir() or get_archive_stem(Path(image.file))):
            yield from read_path(image.file)
        else:
            yield image


def read_path(path: str) -> Iterator[NamedImage]:
    """Yield the images in the file, directory or archive `path`, or an error if it has none."""
    files = walk_images(Path(path), path)
    first = next(files, ImageFile(path, (), error=HffslError("no images in it")))
    yield from map(name_file, chain([first], files))


def name_file(file: ImageFile) -> NamedImage:
    """Return the content of `file`, or its error, as an image to predict."""
    cause = str(file.error).removeprefix(f"{file.name}: ")
    image = UnreadableImageError(file.name, cause) if file.error else file.content
    return NamedImage(file.name, image, len(file.content), file.name)


def read_image(index: int, item: object) -> NamedImage:
    """Return `item`, the image at `index` of a call, in a form that any thread can decode later."""
    if isinstance(item, NamedImage):
        return item
    if isinstance(item, str | os.PathLike):
        path = os.path.expanduser(item)  # noqa: PTH111 (Path would normalize the name)
        return NamedImage(path, path, get_file_signature(path).size, path)
    name = f"image {index}"
    try:
        with wrap_decode_errors(name):
            image = _copy_image(item, name)
    except UnreadableImageError as error:
        return NamedImage(name, error)
    size = len(image) if isinstance(image, bytes) else image.width * image.height // 8
    return NamedImage(name, image, size)


def normalize_class_name(name: object) -> str:
    """Return `name` in Unicode NFC, like the names of class directories."""
    if not isinstance(name, str) or not name.strip() or SURROGATE.search(name):
        raise HffslError(f"a class name should be a nonempty string, not {name!r}")
    return unicodedata.normalize("NFC", name)


def _is_single(images: object) -> bool:
    if isinstance(images, np.ndarray) and images.dtype.kind not in "OU":
        # (3, H, W) may be one image with its channels first, which is then rejected.
        return images.ndim < 3 or (images.ndim == 3 and (images.shape[2] <= 4 or len(images) == 3))
    is_text_or_data = isinstance(images, str | bytes | bytearray | memoryview)
    return is_text_or_data or hasattr(images, "read") or not isinstance(images, Iterable)


def _copy_image(item: object, name: str) -> bytes | Image.Image:
    """The caller may close `item`, modify it or seek to another frame before it is decoded."""
    if isinstance(item, Image.Image):
        with suppress(AssertionError):  # Pillow asserts that the file is open.
            return item.copy()
    if isinstance(item, Image.Image) or getattr(item, "closed", False):
        raise UnreadableImageError(name, "its file was closed before it was read")
    if isinstance(item, np.ndarray):
        has_image_shape = item.ndim >= 2 and item.shape[2:] in ((), (1,), (3,), (4,))
        if item.dtype != np.uint8 or not has_image_shape or not item.size:
            expected = "expected uint8 of shape (H, W) or (H, W, 3)"
            raise UnreadableImageError(name, f"{item.dtype} array, shape {item.shape}; {expected}")
        return Image.fromarray(item[..., 0] if item.shape[2:] == (1,) else item).copy()
    if hasattr(item, "read") and not isinstance(item, io.TextIOBase):
        with suppress(AttributeError, OSError):  # Like Pillow, rewind a file that is seekable.
            item.seek(0)  # type: ignore[attr-defined]
        item = item.read()
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    expected = "a path, bytes, a binary file, a PIL image or a uint8 array"
    raise UnreadableImageError(name, f"should be {expected}, not {type(item).__name__}")

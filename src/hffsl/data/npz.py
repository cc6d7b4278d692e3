"""Stream the images of an ImageNet64 batch one at a time, because a batch is 1.5 GB."""

import io
import math
import re
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.lib import format as npy
from PIL import Image

from hffsl.data.archives import READ_ERRORS, Member
from hffsl.errors import HffslError
from hffsl.imaging.decode import UnreadableImageError

BATCH_STEM = re.compile(r"train_data_batch_[0-9]+|val_data")
BATCH_NAME = re.compile(rf"(?:{BATCH_STEM.pattern})\.npz")
PICKLE_MAGIC = b"\x80"
MAX_IMAGE_SIZE = 256
PICKLED_BATCH_MESSAGE = "a pickled batch can execute code; download ImageNet64 in npz format"


def is_pickled(member: Member) -> bool:
    """Return whether `member` is an ImageNet64 batch in pickle format."""
    if not BATCH_STEM.fullmatch(member.path.name):
        return False
    with member.open() as file:
        return file.read(1) == PICKLE_MAGIC


def read_batch(member: Member, name: str, names_only: bool) -> Iterator[tuple[int, bytes]]:
    """Yield the label and the BMP encoding of each image in the npz file `member`.

    Args:
        member: The batch.
        name: The name of `member` in error messages.
        names_only: Yield empty bytes instead of each image.

    Raises:
        HffslError: The file is corrupt.
        UnreadableImageError: It contains other arrays. They may be the user's own, so this error
            is not fatal.
    """
    try:
        with member.open() as file, zipfile.ZipFile(file) as arrays:
            with arrays.open("labels.npy") as stream:
                labels = npy.read_array(stream, allow_pickle=False)
            if labels.ndim != 1 or labels.dtype.kind not in "iu":
                raise ValueError("labels must be a 1-D integer array")
            with arrays.open("data.npy") as stream:
                image_size = _read_image_size(stream, len(labels))
                for label in labels.tolist():
                    yield label, b"" if names_only else _read_image(stream, image_size)
    except READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or "corrupt or truncated npz file"
        raise HffslError(f"{name}: {cause}") from error
    except (KeyError, ValueError, RuntimeError) as error:
        message = "data or labels is missing" if isinstance(error, KeyError) else str(error)
        cause = message.partition("\n")[0]
        raise UnreadableImageError(name, f"not an ImageNet64 batch: {cause}") from error


def _read_image_size(stream: IO[bytes], image_count: int) -> int:
    """Parse the npy header, which leaves `stream` at the first image. Return the side length."""
    is_version_1 = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, is_column_major, dtype = read_header(stream)
    size = math.isqrt(shape[-1] // 3) if shape else 0
    if dtype != np.uint8 or shape != (image_count, 3 * size**2) or not 0 < size <= MAX_IMAGE_SIZE:
        raise ValueError(f"data is {dtype} {shape}; expected uint8 ({image_count}, 12288)")
    if is_column_major:
        raise ValueError("data is in column-major order; expected row-major order")
    return size


def _read_image(stream: IO[bytes], size: int) -> bytes:
    """Return the next image as BMP, the fastest lossless input format of the shared decoder."""
    planes = stream.read(3 * size**2)
    if len(planes) < 3 * size**2:
        raise EOFError
    pixels = np.frombuffer(planes, np.uint8).reshape(3, size, size).transpose(1, 2, 0)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "BMP")
    return file.getvalue()

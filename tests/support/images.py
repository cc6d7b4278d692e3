"""Synthetic images that a tiny network can learn: a class is a polyline, an image adds jitter."""

import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageDraw


def make_drawing(label, index):
    """Return image number `index` of the class `label`: 48 x 48 grayscale, deterministic."""
    label_seed = zlib.crc32(label.encode())
    points = np.random.default_rng(label_seed).uniform(6, 42, (5, 2))
    jitter = np.random.default_rng([label_seed, index]).normal(0, 1.2, (5, 2))
    image = Image.new("L", (48, 48), 255)
    ImageDraw.Draw(image).line((points + jitter).ravel().tolist(), fill=0, width=3)
    return image


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def make_oversized_png():
    """Return a small PNG file whose header declares 210 megapixels."""
    content = bytearray(encode_image(make_drawing("oversized", 0)))
    content[16:24] = struct.pack(">II", 15000, 14000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def write_class(parent_directory, label, image_count=8):
    class_directory = parent_directory / label
    class_directory.mkdir(parents=True, exist_ok=True)
    for index in range(image_count):
        make_drawing(label, index).save(class_directory / f"{index}.png")


def write_dataset(data_directory, base_count=24, novel_count=12, val_count=3):
    """Write the classes `base/base-00`, `novel/novel-00`, `val/val-00` and so on."""
    for role, class_count in (("base", base_count), ("novel", novel_count), ("val", val_count)):
        for index in range(class_count):
            write_class(data_directory / role, f"{role}-{index:02}")


def make_photo(label, index):
    """Return a 96 x 96 RGB image: the coarse colors are the class's, and the texture is its own."""
    label_seed = zlib.crc32(label.encode())

    def make_layer(seed, size):
        noise = np.random.default_rng(seed).integers(0, 256, (size, size, 3), np.uint8)
        return Image.fromarray(noise).resize((96, 96), Image.Resampling.BICUBIC)

    texture = Image.blend(
        make_layer([label_seed, index], 12), make_layer([index, label_seed], 48), 0.5
    )
    return Image.blend(make_layer(label_seed, 3), texture, 0.4)

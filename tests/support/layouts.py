"""Small datasets from lists of paths, and the index that hffsl builds of them."""

import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

from hffsl.data.annotations.resolve import resolve_layout
from hffsl.data.discovery import find_sources
from hffsl.data.image_cache import ImageCache
from hffsl.imaging.decode import Preprocessing
from tests.support.images import encode_image, make_drawing


def write_files(directory, paths, contents=None):
    """Write a distinct image at each of `paths`, and the text or bytes of `contents` by path.

    The part of a path after ".zip/" is a member of that archive.
    """
    files = {path: encode_image(make_drawing(path, 0)) for path in paths} | (contents or {})
    for path, content in files.items():
        archive_stem, separator, member = path.partition(".zip/")
        file = directory / (f"{archive_stem}.zip" if separator else path)
        file.parent.mkdir(parents=True, exist_ok=True)
        if separator:
            with zipfile.ZipFile(file, "a") as archive:
                archive.writestr(member, content)
        else:
            file.write_bytes(content.encode() if isinstance(content, str) else content)


def read_layout(directory, zip_encoding=None):
    def list_sources():
        return (x._replace(zip_encoding=zip_encoding) for x in find_sources(directory, "data"))

    with TemporaryDirectory() as cache_directory:
        cache = ImageCache(Path(cache_directory), Preprocessing(16, False, "pad"), list_sources)
        return resolve_layout(cache.scan_sources())


def describe_images(directory):
    """Return "ROLE:LABEL:SPLIT", or the error, for each image. The defaults are omitted."""
    return {
        image.file.removeprefix("data/"): image.error
        or f"{image.role}:{image.label}:{image.split}".removeprefix("novel:").removesuffix(":")
        for image in read_layout(directory).images
    }

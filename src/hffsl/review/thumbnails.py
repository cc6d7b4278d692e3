"""Thumbnails. An image is named by its digest, and is always encoded anew as JPEG."""

import io
from base64 import b64encode

import pandas as pd
from fastapi import APIRouter, HTTPException, Response
from PIL import Image

from hffsl.imaging.decode import Pixels, Preprocessing
from hffsl.review.context import ContextParameter

SIZE = 320
PREPROCESSING = Preprocessing(SIZE, color=True, fit="crop")
CACHE_HEADERS = {"Cache-Control": "private, max-age=31536000, immutable"}

router = APIRouter()


@router.get("/thumbnails/{digest}")
def get_thumbnail(context: ContextParameter, digest: str) -> Response:
    overview = context.overview
    catalog, pixels = overview.catalog, None
    if catalog and (image := catalog.digests.get(digest)):
        if (path := overview.workspace.root / image.file).is_file():
            pixels = PREPROCESSING.decode(path, image.file)
        else:  # Finding a member of an archive may take long.
            [pixels] = catalog.pixels.get_thumbnails(pd.DataFrame({"digest": [digest], "turns": 0}))
    elif file := overview.editor.inbox.find_file(digest):
        pixels = PREPROCESSING.decode(file)
    if pixels is None:
        raise HTTPException(404, "There is no such image.")
    return Response(_encode_jpeg(pixels), headers=CACHE_HEADERS, media_type="image/jpeg")


def encode_data_url(content: bytes) -> str:
    """Return the thumbnail of the image `content` as a URL."""
    return (
        f"data:image/jpeg;base64,{b64encode(_encode_jpeg(PREPROCESSING.decode(content))).decode()}"
    )


def _encode_jpeg(pixels: Pixels) -> bytes:
    Image.fromarray(pixels.squeeze()).save(file := io.BytesIO(), "JPEG", quality=82)
    return file.getvalue()

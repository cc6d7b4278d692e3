"""A rendered dataset that needs no download: a class is a character, an image is one font's glyph.

The fonts are the DejaVu and STIX families that matplotlib ships.
"""

import unicodedata
import zipfile
from collections import Counter
from pathlib import Path

import matplotlib as mpl
import numpy as np
from fontTools.ttLib import TTFont
from fontTools.unicodedata import script
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from hffsl.utils.progress import create_progress_bar

IMAGE_SIZE = 48
FONT_SIZE = 36
MIN_FONT_COUNT = 10
# The role and the directory for each ISO 15924 code. Roles are assigned by script, not character.
SCRIPTS = {
    "Latn": ("base", "Latin"),
    "Zyyy": ("base", "Symbols"),
    "Grek": ("novel", "Greek"),
    "Cyrl": ("novel", "Cyrillic"),
    "Armn": ("val", "Armenian"),
    "Geor": ("val", "Georgian"),
}
# Two characters are homoglyphs if their blurred images reach this cosine similarity in at least
# this number of fonts.
MIN_HOMOGLYPH_SIMILARITY = 0.995
MIN_HOMOGLYPH_FONT_COUNT = 3

type Glyphs = dict[str, dict[str, Image.Image]]
"""Images by character and then by font name."""


def write_glyphs(destination: Path) -> None:
    """Write the dataset to the directory `destination`, as one zip archive per script."""
    glyphs = deduplicate_glyphs(render_glyphs())
    for script_code, (role, directory) in SCRIPTS.items():
        (destination / role).mkdir(exist_ok=True)
        with zipfile.ZipFile(destination / role / f"{directory.lower()}.zip", "w") as archive:
            for character in (key for key in glyphs if script(key) == script_code):
                label = f"{directory}/U+{ord(character):04X} {unicodedata.name(character).lower()}"
                for font_name, image in glyphs[character].items():
                    # A ZipInfo has a fixed timestamp, so the archive is reproducible.
                    with archive.open(zipfile.ZipInfo(f"{label}/{font_name}.png"), "w") as file:
                        image.save(file, "PNG")


def render_glyphs() -> Glyphs:
    """Return the images of letters, digits, punctuation and symbols, in code point order."""
    directory = Path(mpl.get_data_path(), "fonts", "ttf")
    files = sorted([*directory.glob("DejaVu*.ttf"), *directory.glob("STIXGeneral*.ttf")])
    charsets = {file: _read_charset(file) for file in files if "Display" not in file.stem}
    font_counts = Counter(character for charset in charsets.values() for character in charset)
    glyphs: Glyphs = {key: {} for key in sorted(font_counts) if font_counts[key] >= MIN_FONT_COUNT}
    with create_progress_bar("render", len(charsets), "fonts") as progress_bar:
        for file, charset in charsets.items():
            font = ImageFont.truetype(file, FONT_SIZE, layout_engine=ImageFont.Layout.BASIC)
            for character in charset.intersection(glyphs):
                if image := _render_glyph(character, font):
                    glyphs[character][file.stem] = image
            progress_bar.update()
    return glyphs


def deduplicate_glyphs(glyphs: Glyphs) -> Glyphs:
    """Return `glyphs` without homoglyphs of earlier characters and without duplicate images."""
    homoglyphs = _find_homoglyphs(glyphs)
    seen_pixels: set[bytes] = set()
    unique_glyphs: Glyphs = {}
    for character, images in glyphs.items():
        font_by_pixels = {image.tobytes(): font for font, image in images.items()}
        fonts = [font for pixels, font in font_by_pixels.items() if pixels not in seen_pixels]
        if character not in homoglyphs and len(fonts) >= MIN_FONT_COUNT:
            unique_glyphs[character] = {font: images[font] for font in fonts}
            seen_pixels.update(font_by_pixels)
    return unique_glyphs


def _read_charset(file: Path) -> set[str]:
    with TTFont(file) as font:
        characters = [char for char in map(chr, font.getBestCmap()) if script(char) in SCRIPTS]
    return {char for char in characters if unicodedata.category(char)[0] in "LNPS"}


def _render_glyph(character: str, font: ImageFont.FreeTypeFont) -> Image.Image | None:
    """Render black on white, centered and not rescaled, so that o and O differ."""
    canvas = Image.new("L", (3 * IMAGE_SIZE, 3 * IMAGE_SIZE))
    ImageDraw.Draw(canvas).text((IMAGE_SIZE, IMAGE_SIZE), character, fill=255, font=font)
    box = canvas.getbbox()
    if box is None or max(box[2] - box[0], box[3] - box[1]) > IMAGE_SIZE:
        return None
    left, top = (box[0] + box[2] - IMAGE_SIZE) // 2, (box[1] + box[3] - IMAGE_SIZE) // 2
    return ImageOps.invert(canvas.crop((left, top, left + IMAGE_SIZE, top + IMAGE_SIZE)))


def _find_homoglyphs(glyphs: Glyphs) -> set[str]:
    """Return the later character of each homoglyph pair."""
    font_counts: Counter[tuple[str, str]] = Counter()
    for font in {font for images in glyphs.values() for font in images}:
        characters = [character for character, images in glyphs.items() if font in images]
        features = np.stack([_compute_features(glyphs[char][font]) for char in characters])
        pairs = np.argwhere(np.triu(features @ features.T >= MIN_HOMOGLYPH_SIMILARITY, k=1))
        font_counts.update((characters[earlier], characters[later]) for earlier, later in pairs)
    return {later for (_, later), count in font_counts.items() if count >= MIN_HOMOGLYPH_FONT_COUNT}


def _compute_features(image: Image.Image) -> NDArray[np.float32]:
    """Return the blurred, downsampled and inverted pixels of `image` as a unit vector."""
    pixels = 255 - np.asarray(image.filter(ImageFilter.BoxBlur(1)).reduce(2), np.float32).ravel()
    return pixels / np.float32(np.linalg.norm(pixels) + 1e-6)

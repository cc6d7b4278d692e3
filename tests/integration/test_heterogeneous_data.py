"""Training and `hffsl predict` on mixed image formats, unusual names and imbalanced classes."""

import csv
import io
import json
import shutil
import unicodedata

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image, ImageOps

import hffsl
from hffsl.pipeline.artifacts import open_dataset
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.workspace.paths import Workspace
from tests.support.commands import invoke_cli
from tests.support.images import encode_image, make_drawing, write_class, write_dataset
from tests.support.workspaces import read_samples, run_stages

CLASS_NAMES = [
    *("a, b", "café", "猫", "007", "NA", "null"),
    *("=1+1", "<i>$x_{", "Fruit/Apple/Pink Lady"),
]
IGNORED_FILES = (".DS_Store", "007/._0.png", "__MACOSX/x/1.png", "007/Thumbs.db", "x/notes.txt")


def encode_with_exif_rotation(image):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode_image(image.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif.tobytes())


def encode_with_transparent_background(image):
    foreground = Image.new("RGBA", image.size, "black")
    foreground.putalpha(ImageOps.invert(image))
    return encode_image(foreground)


def encode_with_16_bits(image):
    return encode_image(Image.fromarray(np.asarray(image).astype(np.uint16) * 257))


def make_encoder(image_format, mode="RGB"):
    return lambda image: encode_image(image.convert(mode), image_format)


ENCODERS = {
    "a.JPG": make_encoder("JPEG"),
    "a.webp": make_encoder("WEBP"),
    "a.Bmp": make_encoder("BMP"),
    "a.gif": make_encoder("GIF"),
    "a.tiff": make_encoder("TIFF"),
    "a.avif": make_encoder("AVIF"),
    "a.HEIC": make_encoder("HEIF"),
    "png.jpg": make_encoder("PNG"),
    "cmyk.jpg": make_encoder("JPEG", "CMYK"),
    "palette.png": make_encoder("PNG", "P"),
    "1-bit.png": make_encoder("PNG", "1"),
    "16-bit.png": encode_with_16_bits,
    "exif-rotated.jpg": encode_with_exif_rotation,
    "transparent.png": encode_with_transparent_background,
    "wide.png": lambda image: encode_image(ImageOps.expand(image, (2, 0), fill=255)),
    "50 megapixels.jpg": lambda image: encode_image(image.resize((7100, 7100), 0), "JPEG"),
}
FORMAT_LABELS = [f"formats/{file_name}" for file_name in ENCODERS]


def write_heterogeneous_dataset(data_directory):
    write_dataset(data_directory, novel_count=0, val_count=0)
    for class_name in CLASS_NAMES:
        write_class(data_directory, class_name, image_count=3)
    nfd_directory = data_directory / unicodedata.normalize("NFD", "café")
    nfd_directory.mkdir(exist_ok=True)
    make_drawing("café", 9).save(nfd_directory / "9.png")
    write_class(data_directory, "single", image_count=1)
    write_class(data_directory, "huge", image_count=5000)

    # Each encoding is a class of one image, so a decoding error causes a misclassification.
    for label, (file_name, encode) in zip(FORMAT_LABELS, ENCODERS.items(), strict=True):
        (data_directory / label).mkdir(parents=True)
        (data_directory / label / file_name).write_bytes(encode(make_drawing(label, 0)))

    for relative_path in IGNORED_FILES:
        (data_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (data_directory / relative_path).write_text("not an image")
    write_class(data_directory / ".ipynb_checkpoints", "saved", image_count=1)
    (data_directory / "empty").mkdir()
    (data_directory / "=truncated").mkdir()
    truncated_png = encode_image(make_drawing("truncated", 0))[:90]
    (data_directory / "=truncated/1.png").write_bytes(truncated_png)
    shutil.copy(data_directory / "007/0.png", data_directory / "null/copy.png")


@pytest.fixture(scope="module")
def heterogeneous_workspace(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("heterogeneous"))
    write_heterogeneous_dataset(workspace.data)
    run_stages(
        workspace,
        split={"shots": "all"},
        imprint={"views": "turns", "balance": True},
        finetune={"max_steps": 30, "balance": True, "class_poses": "all"},
    )
    return workspace


@pytest.fixture(scope="module")
def model(heterogeneous_workspace):
    return hffsl.load(heterogeneous_workspace.candidate)


def run_predict(workspace, class_directory_name, output_format):
    options = ("--model", workspace.candidate, "--format", output_format)
    input_directory = workspace.data / class_directory_name
    return invoke_cli(workspace.root, "predict", input_directory, *options).stdout


def test_model_classes_are_directories_with_valid_images(model):
    novel_classes = {name for name in model.classes if "base" not in name}
    assert novel_classes == {*CLASS_NAMES, "single", "huge", *FORMAT_LABELS}


def test_validate_reports_invalid_files_and_emptied_class(heterogeneous_workspace):
    rejected_files = pd.read_csv(heterogeneous_workspace.rejected)["file"]
    # Among 5,000 generated images, some can be byte-identical.
    rejected_files = set(rejected_files[~rejected_files.str.contains("huge")])
    assert rejected_files == {"data/=truncated", "data/=truncated/1.png", "data/null/copy.png"}


def test_predict_recognizes_original_image_of_each_encoding(model):
    predictions = model.predict(make_drawing(label, 0) for label in FORMAT_LABELS)
    assert [prediction.label for prediction in predictions] == FORMAT_LABELS


def test_training_and_prediction_decode_each_encoding_identically(heterogeneous_workspace, model):
    samples = read_samples(heterogeneous_workspace).query("label.str.startswith('formats')")
    cache = EmbeddingCache(open_dataset(heterogeneous_workspace), model.network)
    training_embeddings = cache.embed(samples, model.transform).numpy()
    files = [heterogeneous_workspace.root / file for file in samples["file"]]
    assert model.embed(files) == pytest.approx(training_embeddings, abs=1e-4)
    lines = run_predict(heterogeneous_workspace, "formats", "jsonl").splitlines()
    assert sorted(json.loads(line)["label"] for line in lines) == sorted(samples["label"])


def test_predict_recalls_classes_of_1_and_5000_images(model):
    for label in ("single", "huge"):
        predictions = model.predict(make_drawing(label, index) for index in range(6000, 6050))
        assert sum(prediction.label == label for prediction in predictions) >= 40, label


def test_predict_escapes_spreadsheet_formula_in_csv(heterogeneous_workspace):
    rows = csv.DictReader(io.StringIO(run_predict(heterogeneous_workspace, "=1+1", "csv")))
    assert {row["label"] for row in rows} == {"'=1+1"}

"""Each method of a classifier gives the same result for every type of image input."""

import io
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from hffsl import HffslError
from tests.support.models import CLASS_IMAGES, CLASS_NAMES, make_classifier


class NonSeekableStream(io.BytesIO):
    def seekable(self):
        return False

    def seek(self, *_):
        raise io.UnsupportedOperation


def write_to_buffer(path):
    """Return a buffer whose position is at its end, as after `Image.save`."""
    buffer = io.BytesIO()
    buffer.write(path.read_bytes())
    return buffer


def read_array(path, mode="L"):
    with Image.open(path) as image:
        return np.asarray(image.convert(mode))


def open_each_file(paths):
    """Close each file as soon as the next one is requested."""
    for path in paths:
        with path.open("rb") as file:
            yield file


def overwrite_one_array(paths):
    """Yield the same array for each image, as a video reader does."""
    frame = read_array(paths[0]).copy()
    for path in paths:
        frame[:] = read_array(path)
        yield frame


def create_archive(paths, archive_format):
    """Return the path of an archive that stores `paths` in order, beside their directory."""
    directory = paths[0].parent
    if archive_format != "zip":
        return shutil.make_archive(directory, archive_format, directory)
    with zipfile.ZipFile(directory.with_suffix(".zip"), "w") as archive:
        for path in paths:
            archive.write(path, path.name)
    return archive.filename


def imprint_images(model, images):
    model = replace(model)
    model.add_images({"new": images})
    return model.head.weights.tolist()


METHODS = {
    "predict": lambda model, images: model.predict(images),
    "predict_proba": lambda model, images: model.predict_proba(images).tolist(),
    "embed": lambda model, images: model.embed(images).tolist(),
    "add_images": imprint_images,
}
SINGLE_INPUTS = {
    "str": str,
    "bytes": Path.read_bytes,
    "bytearray": lambda path: bytearray(path.read_bytes()),
    "memoryview": lambda path: memoryview(path.read_bytes()),
    "BytesIO": lambda path: io.BytesIO(path.read_bytes()),
    "BytesIO at end": write_to_buffer,
    "non-seekable stream": lambda path: NonSeekableStream(path.read_bytes()),
    "stream with only read": lambda path: SimpleNamespace(read=path.read_bytes),
    "PIL image": lambda path: Image.fromarray(read_array(path)),
    "array (H, W)": read_array,
    "array (H, W, 1)": lambda path: read_array(path)[..., None],
    "array (H, W, 3)": lambda path: read_array(path, "RGB"),
    "array (H, W, 4)": lambda path: read_array(path, "RGBA"),
    "column-major array": lambda path: np.asfortranarray(read_array(path, "RGB")),
}
MULTIPLE_INPUTS = {
    "array (N, H, W)": lambda paths: np.stack([read_array(path) for path in paths]),
    "array (N, H, W, 3)": lambda paths: np.stack([read_array(path, "RGB") for path in paths]),
    "array of str": lambda paths: np.array([*map(str, paths)]),
    "array of Path": np.array,
    "open files": open_each_file,
    "overwritten array": overwrite_one_array,
    "mixed types": lambda paths: (paths[0], read_array(paths[1]), *map(write_to_buffer, paths[2:])),
    "directory": lambda paths: paths[0].parent,
    "directory in list": lambda paths: [str(paths[0].parent)],
    "zip": lambda paths: create_archive(paths, "zip"),
    "tar.gz": lambda paths: create_archive(paths, "gztar"),
}


@pytest.fixture(scope="module")
def model():
    return make_classifier()


@pytest.fixture
def paths(tmp_path):
    """A PNG file for each of CLASS_IMAGES, in one directory."""
    (tmp_path / "images").mkdir()
    files = [tmp_path / f"images/{index}.png" for index in range(len(CLASS_IMAGES))]
    for image, file in zip(CLASS_IMAGES, files, strict=True):
        image.save(file)
    return files


@pytest.mark.parametrize("convert_path", SINGLE_INPUTS.values(), ids=SINGLE_INPUTS)
def test_single_input_gives_same_result_as_path(convert_path, model, paths):
    for name, run_method in METHODS.items():
        assert run_method(model, convert_path(paths[0])) == run_method(model, paths[0]), name
        assert run_method(model, [*map(convert_path, paths)]) == run_method(model, paths), name


@pytest.mark.parametrize("convert_paths", MULTIPLE_INPUTS.values(), ids=MULTIPLE_INPUTS)
def test_multiple_inputs_give_same_result_as_paths(convert_paths, model, paths):
    for name, run_method in METHODS.items():
        assert run_method(model, convert_paths(paths)) == run_method(model, paths), name


@pytest.mark.parametrize("run_method", METHODS.values(), ids=METHODS)
def test_binary_file_is_one_image_and_stays_open(run_method, model, paths):
    with paths[0].open("rb") as file:
        assert run_method(model, file) == run_method(model, file) == run_method(model, paths[0])
        assert not file.closed


def test_color_array_has_rgb_channel_order(model, tmp_path):
    pixels = np.dstack(CLASS_IMAGES[:3])
    Image.fromarray(pixels).save(tmp_path / "color.png")
    assert model.predict(pixels) == model.predict(tmp_path / "color.png")
    assert model.predict(pixels) != model.predict(pixels[..., ::-1])


def test_prediction_file_is_set_only_for_images_on_disk(model, paths):
    (paths[0].parent / "notes.txt").write_text("not an image")
    archive = create_archive(paths, "gztar")
    inputs = [paths[1], paths[1].read_bytes(), CLASS_IMAGES[1], paths[0].parent, archive]
    files = [str(paths[1]), None, None, *map(str, paths), *(f"{archive}/{p.name}" for p in paths)]
    labels = CLASS_NAMES[1:2] * 3 + CLASS_NAMES * 2
    predictions = model.predict(inputs)
    assert [prediction.file for prediction in predictions] == files
    assert [prediction.label for prediction in predictions] == labels


def assert_each_method_raises(model, images, message):
    for run_method in METHODS.values():
        with pytest.raises(HffslError, match=message):
            run_method(model, images)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((8, 8)), r"float64 array.*\(8, 8\)"),
        (np.zeros((2, 8, 8, 3), np.float32), r"float32 array.*\(8, 8, 3\)"),
        (np.zeros(8, np.uint8), r"uint8 array.*\(8,\)"),
        (np.zeros((2, 3, 8, 8), np.uint8), r"uint8 array.*\(3, 8, 8\)"),
        (np.zeros((3, 8, 8), np.uint8), r"uint8 array.*\(3, 8, 8\)"),
        (np.zeros((0, 0, 3), np.uint8), r"uint8 array.*\(0, 0, 3\)"),
    ],
    ids=[
        "float64",
        "stacked float32",
        "one axis",
        "stacked channels first",
        "channels first",
        "empty",
    ],
)
def test_invalid_array_error_has_dtype_and_shape(array, message, model):
    assert_each_method_raises(model, array, rf"image 0: {message}; expected uint8 of shape \(H, W")


def test_file_in_text_mode_raises(model, paths):
    with paths[0].open(encoding="utf-8") as file:
        assert_each_method_raises(model, file, "image 0: should be .*a binary file.* not TextIO")


def test_text_file_error_has_its_path(model, tmp_path):
    (tmp_path / "notes.txt").write_text("text")
    assert_each_method_raises(model, tmp_path / "notes.txt", r"notes\.txt: not a readable image")


def test_closed_file_error_does_not_report_corruption(model, paths):
    with paths[0].open("rb") as file:
        pass
    assert_each_method_raises(model, [paths[0], file], "image 1: (?!corrupt).*closed")


def test_directory_without_images_raises(model, tmp_path):
    (tmp_path / "empty").mkdir()
    assert_each_method_raises(model, tmp_path / "empty", "empty: no images in it")


def test_corrupt_image_in_directory_error_has_its_path(model, paths):
    paths[2].write_bytes(b"text")
    assert_each_method_raises(model, paths[0].parent, r"images/2\.png: not a readable image")


def test_truncated_archive_error_has_its_path(model, paths):
    archive = Path(create_archive(paths, "zip"))
    archive.write_bytes(archive.read_bytes()[:100])
    assert_each_method_raises(model, archive, r"images\.zip: corrupt or truncated archive")


def test_path_may_start_with_home_directory(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "images").mkdir()
    CLASS_IMAGES[1].save(tmp_path / "images/a.png")
    assert [p.label for p in model.predict(["~/images/a.png", "~/images"])] == [CLASS_NAMES[1]] * 2

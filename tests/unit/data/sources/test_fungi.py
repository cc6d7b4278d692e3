import pytest

from hffsl.errors import HffslError
from hffsl.pipeline.scaffold import fill_data
from tests.support.datasets import archive_directory, create_preset_workspace, write_fungi


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: text[:-20], "corrupt or truncated JSON"),
        (
            lambda text: text.replace('"category_id": 3', '"category_id": 4'),
            "missing key or ID 4",
        ),
        (lambda text: f"[{text}]", "expected COCO format"),
    ],
    ids=["truncated", "unknown category", "top-level array"],
)
def test_fill_data_reports_invalid_fungi_annotations(corrupt_text, message, tmp_path):
    source = write_fungi(tmp_path / "source")
    annotation_file = source / "val.json"
    annotation_file.write_text(corrupt_text(annotation_file.read_text()))
    with pytest.raises(HffslError, match=rf"source/val\.json: .*{message}"):
        create_preset_workspace(tmp_path / "new", "fungi", source)


def test_fill_data_requires_fungi_annotations_and_images(tmp_path):
    workspace = create_preset_workspace(tmp_path / "new", "fungi")
    source = write_fungi(tmp_path / "source")
    image_archive = archive_directory(source / "images", tmp_path / "images")
    with pytest.raises(HffslError, match=r"has no train\.json or val\.json"):
        fill_data(workspace, "fungi", image_archive)
    with pytest.raises(HffslError, match="none of the annotated images exists"):
        fill_data(workspace, "fungi", source)
    assert not workspace.data.exists()

from hffsl.data.sources.glyphs import write_glyphs
from tests.support.datasets import read_images_by_role

LATIN_A, GREEK_ALPHA, CYRILLIC_A, CYRILLIC_ZHE = "0041", "0391", "0410", "0416"


def test_write_glyphs_writes_1000_distinct_classes_with_disjoint_scripts_per_role(tmp_path):
    write_glyphs(tmp_path)
    images_by_role = read_images_by_role(tmp_path)
    base_classes, novel_classes = images_by_role["base"], images_by_role["novel"]
    assert {label.partition("/")[0] for label in base_classes} == {"Latin", "Symbols"}
    assert {label.partition("/")[0] for label in novel_classes} == {"Greek", "Cyrillic"}

    served_classes = base_classes | novel_classes
    images = [image for class_images in served_classes.values() for image in class_images]
    assert len(served_classes) >= 1000
    assert min(map(len, served_classes.values())) >= 10
    assert len(set(images)) == len(images)

    # Of the three homoglyphs of "A", only the first is a class.
    code_points = {label.split("U+")[1][:4] for label in served_classes}
    assert {LATIN_A, CYRILLIC_ZHE} <= code_points
    assert code_points.isdisjoint({GREEK_ALPHA, CYRILLIC_A})

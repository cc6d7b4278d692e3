"""Great Expectations in the pipeline and `Check.is_satisfied` in the library give one result."""

import pytest

from hffsl.config.schema import ValidateParams
from hffsl.data.checks import build_checks
from hffsl.data.entries import Entry
from hffsl.data.index import build_dataset_index
from hffsl.pipeline.expectations import run_expectations

HAS_IMAGES, MAX_REJECTED, TWO_CLASSES, ONE_ROLE, MIN_IMAGES = range(5)


def make_entries(label, count, role="novel", error=None):
    files = [f"data/{role}/{label}/{index}.png" for index in range(count)]
    return [Entry(file, role, label, digest=file, error=error) for file in files]


def make_checks(entries, **settings):
    return build_checks(build_dataset_index(entries, None), ValidateParams(**settings))


@pytest.mark.parametrize(
    ("entries", "expected_failures"),
    [
        pytest.param(make_entries("a", 2) + make_entries("b", 2), [], id="valid"),
        pytest.param([], [HAS_IMAGES, TWO_CLASSES], id="no images"),
        pytest.param(
            make_entries("a", 2, error="empty file"), [MAX_REJECTED, TWO_CLASSES], id="all rejected"
        ),
        pytest.param(
            make_entries("a", 2) + make_entries("b", 2, "val"), [TWO_CLASSES], id="one served class"
        ),
        pytest.param(make_entries("a", 2) + make_entries("a", 2, "base"), [ONE_ROLE], id="roles"),
        pytest.param(make_entries("a", 2) + make_entries("b", 1), [MIN_IMAGES], id="min_images"),
    ],
)
def test_expectations_and_is_satisfied_fail_same_checks(entries, expected_failures):
    checks = make_checks(entries, min_images=2)
    expected = [checks[index].description for index in expected_failures]
    assert [check.description for check in checks if not check.is_satisfied()] == expected
    assert [check.description for check in run_expectations(checks)[0]] == expected


# In floating point, 1 - 0.7 is above 0.3, and 1 - 0.07 is below 0.93.
@pytest.mark.parametrize(
    ("max_rejected", "image_count", "allowed_count"),
    [(0, 10, 0), (0.1, 10, 1), (0.1, 19, 1), (0.7, 10, 7), (0.07, 100, 7), (0.001, 3000, 3)],
)
def test_max_rejected_is_inclusive_in_both_implementations(
    max_rejected, image_count, allowed_count
):
    def make_check(rejected_count):
        entries = make_entries("a", image_count - rejected_count)
        entries += make_entries("b", rejected_count, error="empty file")
        return make_checks(entries, max_rejected=max_rejected)[MAX_REJECTED]

    at_limit, above_limit = make_check(allowed_count), make_check(allowed_count + 1)
    assert at_limit.is_satisfied()
    assert not above_limit.is_satisfied()
    [failed_check], _ = run_expectations([at_limit, above_limit])
    assert failed_check is above_limit


def test_data_docs_show_failing_files_and_classes_as_text(browser):
    rejected_label, small_label = "<b id=injected>R&D $x {{ 1 }} 猫", '<i id="injected">$y &lt;'
    entries = make_entries("valid", 2) + make_entries(small_label, 1)
    entries += make_entries(rejected_label, 2, error="corrupt image (<u id=injected>)")
    _, content = run_expectations(make_checks(entries, min_images=2))

    page = browser.new_page()
    page.set_content(content)
    text = page.inner_text("body")
    for entry in entries[-2:]:
        assert f"{entry.file}: {entry.error}" in text
    assert small_label in text
    assert "data/novel/valid" not in text
    assert page.locator("#injected").count() == 0

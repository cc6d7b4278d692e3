import pandas as pd
import pytest

from hffsl.config.schema import ValidateParams
from hffsl.data.checks import Check, validate_index
from hffsl.data.entries import Entry
from hffsl.data.index import build_dataset_index
from hffsl.errors import HffslError


def make_entries(label, image_count, role="novel", error=None):
    files = [f"{role}/{label}/{index}.png" for index in range(image_count)]
    return [Entry(file, role, label, digest=file, error=error) for file in files]


def get_error_message(entries, **settings):
    """Return the message of the first failed check, or None if all checks pass."""
    try:
        validate_index(build_dataset_index(entries, None), ValidateParams(**settings), "shop")
    except HffslError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("values", "min_value", "min_fraction", "expected"),
    [
        ([], 1, 1, True),
        ([2, 3], 2, 1, True),
        ([1, 3], 2, 1, False),
        ([0, 1, 1, 1], 1, 0.75, True),
        ([0, 1, 1, 1], 1, 0.76, False),
        ([0, 0], 1, 0, True),
    ],
)
def test_is_satisfied_has_inclusive_limits(values, min_value, min_fraction, expected):
    check = Check("", "", pd.Series(values, dtype=int), min_value, min_fraction)
    assert check.is_satisfied() == expected


def test_describe_failure_has_count_and_first_three_failed_items():
    check = Check("", "{0}: {1} failed", pd.Series([0, 1, 0, 0, 0], ["{a}", *"bcde"]))
    assert check.describe_failure("shop") == "shop: 4 of 5 failed ({a}; c; d)"


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (make_entries("a", 1) + make_entries("b", 1, "base"), None),
        ([], "shop has no images"),
        (
            make_entries("a", 2) + make_entries("b", 2, "val"),
            "shop needs two or more base or novel classes",
        ),
        (
            make_entries("a", 1) + make_entries("a", 1, "val") + make_entries("b", 1),
            "a class is in more than one of base/, novel/ and val/ (a)",
        ),
        (
            make_entries("a", 1, error="empty file"),
            "1 of 1 images would be rejected, more than validate.max_rejected (0.1) allows "
            "(novel/a/0.png: empty file)",
        ),
    ],
    ids=["valid", "empty", "one served class", "two roles", "all rejected"],
)
def test_validate_index_reports_first_failed_check(entries, expected):
    assert get_error_message(entries) == expected


@pytest.mark.parametrize("rejected_count", range(1, 9))
def test_validate_index_accepts_exactly_max_rejected(rejected_count):
    entries = make_entries("a", 1) + make_entries("b", 9 - rejected_count)
    entries += make_entries("c", rejected_count, error="empty file")
    assert get_error_message(entries, max_rejected=rejected_count / 10) is None
    message = get_error_message(entries, max_rejected=rejected_count / 10 - 0.01)
    assert message.startswith(f"{rejected_count} of 10 images would be rejected")


def test_duplicate_counts_as_rejected_only_in_another_class():
    entries = make_entries("a", 1) + make_entries("b", 1)
    duplicate = entries[0]._replace(file="copy.png")
    assert get_error_message([*entries, duplicate], max_rejected=0) is None
    message = get_error_message([*entries, duplicate._replace(label="b")], max_rejected=0)
    assert message.endswith("(copy.png: the same bytes as novel/a/0.png)")


def test_min_images_counts_only_valid_images():
    entries = make_entries("a", 3) + make_entries("b", 3)
    assert get_error_message(entries, min_images=3) is None
    entries[-1] = entries[-1]._replace(error="empty file")
    message = get_error_message(entries, min_images=3, max_rejected=1)
    assert message == "1 of 2 classes have fewer images than validate.min_images (3) (b)"

"""The rules that a dataset index must satisfy. The pipeline runs them in Great Expectations."""

from typing import NamedTuple

import pandas as pd

from hffsl.config.schema import ValidateParams
from hffsl.data.file_types import TEST_ROLE
from hffsl.data.index import filter_valid_images
from hffsl.errors import HffslError

EXAMPLE_COUNT = 3
# For an audit, which must work on the datasets that most need one.
LENIENT_VALIDATION = ValidateParams(max_rejected=1)


class Check(NamedTuple):
    """At least `min_fraction` of the `values` must be `min_value` or more."""

    description: str
    error_template: str
    values: "pd.Series[int]"
    """Indexed by the names of the checked items."""
    min_value: int = 1
    min_fraction: float = 1

    def is_satisfied(self) -> bool:
        return self.values.empty or (self.values >= self.min_value).mean() >= self.min_fraction

    def describe_failure(self, dataset_name: str) -> str:
        """Return the error message, with examples of the items that fail."""
        failed = self.values.index[self.values < self.min_value]
        message = self.error_template.format(dataset_name, f"{len(failed)} of {len(self.values)}")
        return f"{message} ({'; '.join(failed[:EXAMPLE_COUNT])})" if any(failed) else message


def build_checks(index: pd.DataFrame, params: ValidateParams) -> list[Check]:
    """Return the checks of the dataset `index`, the most basic first."""
    images, valid = index[~index["is_redundant"]], filter_valid_images(index)
    valid = valid[valid["role"] != TEST_ROLE]
    is_valid = images["error"].isna().set_axis((images["file"] + ": " + images["error"]).fillna(""))
    served_count = len(valid[valid["role"] != "val"].drop_duplicates(["role", "label"]))
    max_rejected = f"validate.max_rejected ({params.max_rejected:g})"
    min_images = f"validate.min_images ({params.min_images})"
    return [
        Check("The dataset has images", "{0} has no images", pd.Series([len(images)], [""])),
        Check(
            f"The fraction of rejected images is at most {max_rejected}",
            f"{{1}} images would be rejected, more than {max_rejected} allows",
            is_valid.astype(int),
            min_fraction=round(1 - params.max_rejected, 9),
        ),
        Check(
            "There are two or more base or novel classes",
            "{0} needs two or more base or novel classes",
            pd.Series([served_count], [""]),
            min_value=2,
        ),
        Check(
            "Each class has one role",
            "a class is in more than one of base/, novel/ and val/",
            (valid.groupby("label")["role"].nunique() == 1).astype(int),
        ),
        Check(
            f"Each class has at least {min_images} images",
            f"{{1}} classes have fewer images than {min_images}",
            valid.groupby("label").size(),
            min_value=params.min_images,
        ),
    ]


def validate_index(index: pd.DataFrame, params: ValidateParams, dataset_name: str) -> None:
    """Raise for the first check that `index` fails. The message names `dataset_name`."""
    for check in build_checks(index, params):
        if not check.is_satisfied():
            raise HffslError(check.describe_failure(dataset_name))

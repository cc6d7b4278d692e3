"""Runs the data checks in Great Expectations, and renders their Data Docs page."""

import html
from pathlib import Path

import great_expectations as gx
from great_expectations.data_context.types.base import ProgressBarsConfig
from great_expectations.expectations import ExpectColumnValuesToBeBetween
from great_expectations.render.renderer import ValidationResultsPageRenderer
from great_expectations.render.view import DefaultJinjaPageView

from hffsl.data.checks import Check


def run_expectations(checks: list[Check]) -> tuple[list[Check], str]:
    """Return the checks that fail, and the HTML of the Data Docs page."""
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    asset = context.data_sources.add_pandas("data").add_dataframe_asset("index")
    batches, results = asset.add_batch_definition_whole_dataframe("all"), []
    result_format = {"result_format": "COMPLETE", "unexpected_index_column_names": ["item"]}
    for check in checks:
        # Data Docs prints the failing rows without escaping them.
        table = check.values.rename(html.escape).rename_axis("item").reset_index(name="value")
        expectation = ExpectColumnValuesToBeBetween(
            column="value", min_value=check.min_value, mostly=check.min_fraction
        )
        suite = gx.ExpectationSuite(check.description, expectations=[expectation])
        batch = batches.get_batch({"dataframe": table})
        results.append(batch.validate(suite, result_format=result_format))
    documents = [ValidationResultsPageRenderer().render(r).to_json_dict() for r in results]
    # The default template loads scripts and a tracking image from the network.
    view = DefaultJinjaPageView(custom_views_directory=str(Path(__file__).parent / "templates"))
    failed = [check for check, result in zip(checks, results, strict=True) if not result.success]
    return failed, str(view.env.get_template("data_docs.j2").render(documents=documents))

"""Lists, hashes and decodes each image once, and checks the index with Great Expectations."""

from hffsl.config.schema import Params
from hffsl.data.annotations.resolve import resolve_layout
from hffsl.data.checks import build_checks
from hffsl.data.index import add_ingestion_order, build_dataset_index, get_rejected_files
from hffsl.data.summary import describe_layout
from hffsl.errors import HffslError
from hffsl.pipeline.artifacts import open_images, read_optional_table, write_csv, write_table
from hffsl.pipeline.expectations import run_expectations
from hffsl.pipeline.spec import StageResult
from hffsl.utils.files import write_atomic
from hffsl.workspace.dvc_files import reject_empty_data
from hffsl.workspace.paths import Workspace


def run(workspace: Workspace, params: Params) -> StageResult:
    cache = open_images(workspace, params)
    previous = read_optional_table(workspace.dataset_index)
    layout = resolve_layout(cache.scan_sources())
    index = build_dataset_index(layout.images, previous)
    failures, page = run_expectations(build_checks(index, params.validation))
    write_csv(workspace.rejected, ("file", "reason"), get_rejected_files(index))
    write_atomic(workspace.data_docs, page)
    if (
        index.empty and not layout.formats
    ):  # data/ has other files, such as the marker of an unmounted share.
        reject_empty_data(workspace)
    if failures:
        cause = f"{failures[0].describe_failure('data/')}; {describe_layout(layout)}"
        raise HffslError(f"{cause}; see reports/data_docs.html")
    images = add_ingestion_order(index, previous)
    write_table(images, workspace.dataset_index)
    message = f"{len(images):,} images of {images['label'].nunique():,} classes"
    message += f", {cache.decoded_count:,} newly decoded"
    if rejected_count := len(index) - len(images):
        message += f"; {rejected_count:,} rejected, see reports/rejected.csv"
    return StageResult(f"{message}; {describe_layout(layout)}")

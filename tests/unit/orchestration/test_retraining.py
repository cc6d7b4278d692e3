from unittest.mock import Mock

from hffsl.orchestration.retraining import RetrainingRun
from hffsl.workspace.data_snapshot import take_data_snapshot
from tests.support.images import write_class


def test_hash_inputs_changes_with_data_and_params_but_not_outputs(workspace):
    run = RetrainingRun(workspace, Mock(), Mock(), Mock(), Mock())

    def compute_digest():
        return run._hash_inputs(take_data_snapshot(workspace))

    digests = [compute_digest()]
    workspace.lock_file.touch()
    assert compute_digest() == digests[0]

    write_class(workspace.data, "new", image_count=1)
    digests.append(compute_digest())
    (workspace.data / "new").rename(workspace.data / "renamed")
    digests.append(compute_digest())
    workspace.params_file.write_text("seed: 1")
    digests.append(compute_digest())
    assert len(set(digests)) == 4

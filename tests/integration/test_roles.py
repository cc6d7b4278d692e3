"""Role rules in the status report, the split stage and the wheel."""

import shutil

from hffsl.config.io import write_params
from hffsl.config.schema import Params
from hffsl.data.split import get_class_names, select_served
from hffsl.data.wordnet import HYPERNYMS_PATH
from hffsl.tracking.status import get_status_rows
from tests.support.datasets import compute_split, find_present_classes
from tests.support.images import write_class

DOG, TEAPOT, PIZZA = "n02084071", "n04398044", "n07873807"


def test_wheel_contains_wordnet_table_and_license(unpacked_wheel):
    table_directory = unpacked_wheel / "hffsl/data" / HYPERNYMS_PATH.parent.name
    assert (table_directory / HYPERNYMS_PATH.name).read_bytes() == HYPERNYMS_PATH.read_bytes()
    assert "Copyright 2006 by Princeton University" in (table_directory / "LICENSE").read_text()


def test_status_rows_list_waiting_classes_by_wordnet_role_not_directory(workspace):
    shutil.rmtree(workspace.data)
    for directory_name, wnid in (("novel", PIZZA), ("val", TEAPOT), ("base", DOG)):
        write_class(workspace.data / directory_name, wnid, image_count=1)
    write_params(Params(split={"roles": "wordnet"}), workspace.params_file)
    assert get_status_rows(workspace)["Waiting"] == f"2 new classes: {DOG}, {TEAPOT}"


def test_status_predicts_random_roles_and_class_indices_are_stable(workspace):
    params = Params(split={"roles": "random", "random": {"base": 1, "novel": 1, "val": 1}})
    write_params(params, workspace.params_file)
    initial_classes = get_class_names(select_served(compute_split(workspace)))
    assert find_present_classes(workspace) == set(initial_classes)

    for index in range(6):
        write_class(workspace.data, f"species {index}", image_count=2)
    predicted_classes = find_present_classes(workspace)
    updated_classes = get_class_names(select_served(compute_split(workspace)))
    assert predicted_classes == set(updated_classes)
    assert updated_classes[:-4] == initial_classes

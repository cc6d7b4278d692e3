"""The migration of a workspace that release 0.1.0 created to the current workspace format."""

import codecs
import re
import shutil

import pytest

from hffsl.config.io import DESCRIPTIONS, read_params, read_yaml
from hffsl.config.schema import flatten_keys
from hffsl.errors import HffslError
from hffsl.pipeline.migration import migrate_workspace
from hffsl.pipeline.scaffold import TEMPLATES
from hffsl.pipeline.spec import WORKSPACE_FORMAT, build_pipeline
from hffsl.workspace.paths import Workspace
from tests.support.commands import invoke_cli
from tests.support.compatibility import extract_fixture
from tests.support.workspaces import copy_workspace

NEW_KEYS = {
    "validate.zip_encoding": None,
    "imprint.network": "auto",
    "schedule.watch": True,
    "pretrain.pooling": "mean",
    "finetune.touch_up_lr_factor": 1,
}
USER_HEADER = "# Edited by the user: a small network is enough for this catalog.\n"
USER_STAGE = """\
  # Runs after every promotion.
  notify:
    cmd: "echo 'done'"  # To be replaced.
    deps: [reports/metrics.json]

"""


@pytest.fixture
def workspace(tmp_path):
    return Workspace(extract_fixture("shop", tmp_path))


def replace_text(file, old, new):
    text = file.read_text("utf-8")
    assert text.count(old) == 1
    file.write_text(text.replace(old, new), "utf-8")


def read_config_files(workspace):
    return [file.read_bytes() for file in (workspace.params_file, workspace.pipeline_file)]


def test_migration_of_unedited_pipeline_equals_generated_pipeline(workspace, capsys):
    assert read_yaml(workspace.pipeline_file) != build_pipeline()
    migrate_workspace(workspace)
    assert read_yaml(workspace.pipeline_file) == build_pipeline()
    assert f"to workspace format {WORKSPACE_FORMAT}" in capsys.readouterr().err


def test_migration_from_format_2_equals_generated_pipeline(workspace):
    shutil.copy(TEMPLATES / "format-2/pipeline.yaml", workspace.pipeline_file)
    assert (
        read_yaml(workspace.pipeline_file)["stages"]["preflight"]["meta"]["workspace_format"] == 2
    )
    migrate_workspace(workspace)
    assert read_yaml(workspace.pipeline_file) == build_pipeline()
    assert NEW_KEYS.items() <= dict(flatten_keys(read_yaml(workspace.params_file))).items()


def test_migration_keeps_values_and_updates_every_generated_comment(workspace):
    values = read_yaml(workspace.params_file)
    migrate_workspace(workspace)
    assert (
        dict(flatten_keys(read_yaml(workspace.params_file)))
        == dict(flatten_keys(values)) | NEW_KEYS
    )
    text = workspace.params_file.read_text("utf-8")
    assert text.startswith(USER_HEADER)
    comments = re.findall("# (.*)", text.removeprefix(USER_HEADER))
    assert comments == [text for key, text in DESCRIPTIONS.items() if key not in NEW_KEYS]


def test_migration_keeps_user_comments_in_params(workspace):
    replace_text(workspace.params_file, "# RGB, or grey", "# RGB, or grey  # Scans have no color")
    replace_text(workspace.params_file, "# The data checks", "# The data checks, relaxed in May")
    replace_text(workspace.params_file, "  scale: 16 ", "  # 32 diverged (é)\n  scale: 16 ")
    migrate_workspace(workspace)
    text = workspace.params_file.read_text("utf-8")
    assert f"# {DESCRIPTIONS['image.color']}  # Scans have no color\n" in text
    assert "# The data checks, relaxed in May\n" in text
    assert "  # 32 diverged (é)\n  scale: 16 " in text


def test_migration_keeps_user_stages_descriptions_and_commands(workspace):
    file, expected = workspace.pipeline_file, build_pipeline()
    replace_text(file, "  promote:\n", USER_STAGE + "  promote:\n")
    replace_text(file, "Score both models, draw the plots, and hand on the better model.", "Mine")
    replace_text(file, "cmd: hffsl stage pretrain", "cmd: nice hffsl stage pretrain")
    migrate_workspace(workspace)

    expected["stages"]["notify"] = {"cmd": "echo 'done'", "deps": ["reports/metrics.json"]}
    expected["stages"]["evaluate"]["desc"] = "Mine"
    expected["stages"]["pretrain"]["cmd"] = "nice hffsl stage pretrain"
    assert read_yaml(file) == expected
    assert USER_STAGE in file.read_text()


def test_migration_adds_missing_keys_and_sections_with_defaults(workspace):
    file = workspace.params_file
    values, params = read_yaml(file), read_params(file)
    pattern = r"^(  hubs:.*\n|  episode:.*\n(    .*\n)+|workers:\n(  .*\n)+)"
    text, removed_count = re.subn(pattern, "", file.read_text(), flags=re.MULTILINE)
    assert removed_count == 3
    file.write_text(text)
    migrate_workspace(workspace)
    assert dict(flatten_keys(read_yaml(file))) == dict(flatten_keys(values)) | NEW_KEYS
    assert read_params(file) == params
    assert file.read_text().startswith(USER_HEADER)
    assert f"# {DESCRIPTIONS['imprint.balance']}\n" in file.read_text()


def test_migration_is_idempotent_even_if_interrupted_between_files(workspace, capsys):
    old_pipeline = workspace.pipeline_file.read_bytes()
    migrate_workspace(workspace)
    expected = read_config_files(workspace)
    capsys.readouterr()
    migrate_workspace(workspace)
    assert read_config_files(workspace) == expected
    assert capsys.readouterr().err == ""

    workspace.pipeline_file.write_bytes(old_pipeline)
    migrate_workspace(workspace)
    assert read_config_files(workspace) == expected


@pytest.mark.parametrize(
    ("prefix", "newline"),
    [(b"", b"\r\n"), (codecs.BOM_UTF8, b"\n"), (codecs.BOM_UTF8, b"\r\n")],
    ids=["CRLF", "BOM", "BOM and CRLF"],
)
def test_migration_is_independent_of_newlines_and_bom(prefix, newline, workspace, tmp_path):
    copy = copy_workspace(workspace, tmp_path / "copy")
    for file in (copy.params_file, copy.pipeline_file):
        file.write_bytes(prefix + file.read_bytes().replace(b"\n", newline))
    migrate_workspace(workspace)
    migrate_workspace(copy)
    for name in ("params.yaml", "dvc.yaml"):
        assert (copy.root / name).read_text("utf-8-sig") == (workspace.root / name).read_text()


@pytest.mark.parametrize(
    ("file_name", "old", "new", "message"),
    [
        pytest.param(
            "dvc.yaml",
            "  preflight:\n",
            "  renamed:\n",
            "stage 'preflight' was edited or removed: set stages.preflight.meta.workspace_format",
            id="removed stage",
        ),
        pytest.param(
            "dvc.yaml",
            "  preflight:\n",
            "  preflight:\n    meta: a note\n",
            "stage 'preflight' was edited or removed",
            id="edited key",
        ),
        pytest.param(
            "dvc.yaml",
            "  preflight:\n",
            f"  preflight:\n    meta: {{workspace_format: {WORKSPACE_FORMAT + 1}}}\n",
            f"workspace_format is {WORKSPACE_FORMAT + 1}, but .* upgrade it",
            id="newer format",
        ),
        pytest.param("params.yaml", "  hubs:", "  hub:", "did you mean hubs", id="invalid params"),
    ],
)
def test_failed_migration_changes_no_file(file_name, old, new, message, workspace):
    replace_text(workspace.root / file_name, old, new)
    expected = read_config_files(workspace)
    with pytest.raises(HffslError, match=message):
        migrate_workspace(workspace)
    [line] = invoke_cli(workspace.root, "stage", "preflight", succeeds=False).stderr.splitlines()
    assert re.search(message, line)
    assert read_config_files(workspace) == expected


def test_preflight_migrates_workspace_and_status_does_not(workspace):
    expected = read_config_files(workspace)
    invoke_cli(workspace.root, "status")
    assert read_config_files(workspace) == expected
    assert "Migrated" in invoke_cli(workspace.root, "stage", "preflight").stderr
    assert read_yaml(workspace.pipeline_file) == build_pipeline()


def test_migration_keeps_symlink_mode_nulls_and_comment_position(workspace, tmp_path):
    shared_file = workspace.params_file.rename(tmp_path / "shared.yaml")
    workspace.params_file.symlink_to(shared_file)
    shared_file.chmod(0o660)
    shared_file.write_text(re.sub(r"  min_images:.*\n", "", shared_file.read_text()))
    replace_text(workspace.pipeline_file, "  validate:\n", "  # Slow on NFS.\n  validate:\n")
    migrate_workspace(workspace)
    assert workspace.params_file.is_symlink()
    assert shared_file.stat().st_mode & 0o777 == 0o660
    assert "min_images: 1" in shared_file.read_text()
    assert "gpu_pool: null" in shared_file.read_text()
    assert "  # Slow on NFS.\n  validate:\n" in workspace.pipeline_file.read_text()

import pytest

from hffsl.config.effects import find_unused_settings
from hffsl.config.io import (
    PRESET_DIRECTORY,
    apply_overrides,
    load_preset,
    parse_grid_axis,
    read_model_name,
    read_params,
    read_yaml,
    write_params,
)
from hffsl.config.schema import Params, flatten_keys
from hffsl.errors import HffslError
from tests.support.workspaces import make_params

PRESETS = sorted(path.stem for path in PRESET_DIRECTORY.iterdir())
DIVIDER = "# ---- No effect "


@pytest.fixture
def params_path(tmp_path):
    write_params(Params(), tmp_path / "params.yaml")
    return tmp_path / "params.yaml"


def replace_text(path, old_text, new_text):
    assert old_text in path.read_text()
    path.write_text(path.read_text().replace(old_text, new_text, 1))


@pytest.mark.parametrize("model_name", ["shop", "007", "true", "1e3"])
@pytest.mark.parametrize("preset", PRESETS)
def test_write_params_round_trips_preset(preset, model_name, params_path):
    params = apply_overrides(load_preset(preset), {"promote.model_name": model_name})
    write_params(params, params_path)
    assert read_params(params_path) == params


def test_read_params_accepts_bom_and_crlf(params_path):
    params_path.write_bytes(b"\xef\xbb\xbf" + params_path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_params(params_path) == Params()


def test_read_model_name_ignores_invalid_training_setting(params_path):
    replace_text(params_path, "lr: 0.08", "lr: -1")
    assert read_model_name(params_path) == "hffsl"


def test_read_params_accepts_exponent_capitalized_keyword_and_yes(params_path):
    replace_text(params_path, "lr: 0.08", "lr: 1e-3")
    replace_text(params_path, "shots: 5", "shots: All")
    replace_text(params_path, "rotations: false", "rotations: yes")
    params = read_params(params_path)
    assert (params.pretrain.lr, params.split.shots, params.split.rotations) == (0.001, "all", True)


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("  margin:", "  margn:", "pretrain.margn is not a setting; did you mean margin?"),
        ("finetune:", "fine_tune:", "fine_tune is not a setting; did you mean finetune?"),
        ("lr: 0.08", "lr: -1", "pretrain.lr is -1, but should be greater than 0"),
        ("lr: 0.08", "lr: 0,08", "pretrain.lr is '0,08', but should be a valid number"),
        ("lr: 0.08", "lr: .nan", "pretrain.lr is nan, but should be a finite number"),
        ("lr: 0.08", "lr: true", "pretrain.lr is True, but should be a number"),
        ("shots: 5", "shots: 0", "split.shots is 0, but should be greater than or equal to 1 or"),
        ('"*/5 * * * *"', "daily", "schedule.cron is 'daily', but should be a cron line"),
        ('"*/5 * * * *"', '"0 */5 * * * *"', "of 5 fields, not of 6"),
        ("seed: 0", "", "seed is missing"),
        ("seed: 0", "seed: 0\nseed: 1", "line 2: found duplicate key"),
        ("seed: 0", "seed: 0\n\tsize: 1", "line 2: found character '\\t'"),
        (
            "pretrained: false",
            "pretrained: true",
            "pretrain: the compact backbone has no published",
        ),
    ],
)
def test_read_params_error_is_one_line_with_file_key_and_cause(
    old_text, new_text, message, params_path
):
    replace_text(params_path, old_text, new_text)
    with pytest.raises(HffslError, match=r"^params\.yaml[^\n]*$") as error_info:
        read_params(params_path)
    assert message in str(error_info.value)


def apply_first_grid_value(text):
    key, values = parse_grid_axis(text)
    return apply_overrides(make_params(), {key: values[0]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("finetune.epochs", "should be a setting and its values"),
        ("finetune.epochs=[1", "should be a setting and its values"),
        ("finetune.epoch=1", "did you mean epochs"),
        ("finetune.epochs=-1", "finetune.epochs is -1"),
        ("seed.value=1", "seed.value is not a setting"),
        ("pretrain.shrink=sgm", "needs method: cross-entropy"),
        ("finetune.hallucinate.count=5", "needs tune: weights"),
    ],
)
def test_invalid_grid_axis_raises_with_cause(text, message):
    with pytest.raises(HffslError, match=message):
        apply_first_grid_value(text)


def parse_layout(text):
    """Return the line of each dotted key in `text`, and the divider above it in its section."""
    layout, path, dividers = {}, [], []
    for line in filter(None, text.splitlines()):
        depth = (len(line) - len(line.lstrip())) // 2
        path, dividers = path[:depth], [*dividers, None][: depth + 1]
        if line.lstrip().startswith(DIVIDER):
            dividers[depth] = line.strip()
        else:
            path.append(line.partition(":")[0].strip())
            layout[".".join(path)] = line, dividers[depth]
    return layout


@pytest.mark.parametrize("has_base_classes", [True, False])
@pytest.mark.parametrize("preset", PRESETS)
def test_write_params_writes_every_key_and_unused_keys_after_divider(
    preset, has_base_classes, params_path
):
    params = load_preset(preset)
    write_params(params, params_path, has_base_classes)
    expected = dict(flatten_keys(params.model_dump(by_alias=True)))
    assert dict(flatten_keys(read_yaml(params_path))) == expected
    assert read_params(params_path) == params

    unused = find_unused_settings(params, has_base_classes)
    for key, (line, divider) in parse_layout(params_path.read_text()).items():
        if key in unused:
            assert divider == f"{DIVIDER}{unused[key]} ----", key
        else:
            assert divider is None, key
            assert line.partition("  # ")[2], f"{key} has no description"


def test_write_params_moves_network_settings_below_divider_for_weight_tuning(params_path):
    assert parse_layout(params_path.read_text())["finetune.lr"][1] is None
    write_params(apply_overrides(Params(), {"finetune.tune": "weights"}), params_path)
    layout = parse_layout(params_path.read_text())
    assert layout["finetune.lr"][1] == f"{DIVIDER}with finetune.tune: weights ----"
    assert layout["finetune.head_lr"][1] is None

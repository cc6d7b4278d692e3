"""What the wheel and the images contain, the code fingerprints, and the effects of an import."""

import ast
import json
import re
import shutil
import sys
import tomllib
from importlib.metadata import packages_distributions

import grimp
import pytest

from hffsl.config.io import dump_yaml, load_preset, write_params
from hffsl.data.image_cache import SCAN_CODE, ImageCache
from hffsl.export.mlflow_model import RUNTIME_CODE
from hffsl.pipeline.scaffold import TEMPLATE_FILES, TEMPLATES
from hffsl.pipeline.spec import STAGES, build_pipeline
from hffsl.training.embedding_cache import NETWORK_CODE, hash_network
from hffsl.utils.environment import ENVIRONMENT_DEFAULTS
from hffsl.utils.hashing import PACKAGE_DIRECTORY, find_source_files, hash_code
from tests.support.commands import REPOSITORY, run_command, run_python_without
from tests.support.images import write_dataset
from tests.support.models import make_classifier
from tests.support.workspaces import SMALL_PARAMS

PYTHON_VERSION = (REPOSITORY / ".python-version").read_text().strip()
MLOPS_PACKAGES = ("dvc", "mlflow", "prefect", "great_expectations")
LIBRARY_CODE = (
    *("__init__.py", "api.py", "loading.py", "errors.py", "config", "data", "evaluation"),
    *(
        "imaging",
        "inference",
        "models",
        "training",
        "utils",
        "auditing",
        "reporting",
        "evaluating.py",
    ),
)
MODEL_STAGES = {"pretrain", "imprint", "finetune", "evaluate"}
CODE_LISTS = {
    **{name: (f"pipeline/stages/{name}.py", *spec.code.split()) for name, spec in STAGES.items()},
    "network": NETWORK_CODE,
    # The scan cache is inside the image cache, whose key covers `imaging`.
    "scan": (*SCAN_CODE, "imaging"),
    "runtime": RUNTIME_CODE,
}
# These validate, locate, store and report, and compute no part of a result.
INFRASTRUCTURE = (
    *("config", "errors", "utils", "workspace", "data.cache"),
    *("pipeline.artifacts", "pipeline.checkpoints", "pipeline.spec", "pipeline.stages.preflight"),
)
# A later stage receives their results as dependencies: the dataset index and the split.
UPSTREAM_MODULES = ("data.discovery", "data.file_types", "data.image_cache")
# `Classifier` imports these, but no stage predicts from image files.
PREDICTION_MODULES = ("data.inputs", "inference.backends", "inference.predictor")
# `hffsl evaluate` shares the packages of that stage. The audit reads the index of validate.
REPORT_MODULES = (
    "data.entries",
    "data.discovery",
    "data.reading",
    "data.index",
    "inference.results",
)
# `promote` is absent, since it always runs.
EXEMPT_MODULES = {
    "validate": INFRASTRUCTURE,
    "split": (*INFRASTRUCTURE, *UPSTREAM_MODULES, "imaging.decode"),  # The last for a type only.
    **dict.fromkeys(
        sorted(MODEL_STAGES - {"evaluate"}),
        (*INFRASTRUCTURE, *UPSTREAM_MODULES, "data.roles", *PREDICTION_MODULES),
    ),
    "evaluate": (
        *INFRASTRUCTURE,
        *UPSTREAM_MODULES,
        "data.roles",
        *PREDICTION_MODULES,
        *REPORT_MODULES,
    ),
    "network": (*INFRASTRUCTURE, "models.arrays", "models.network"),  # Both for types only.
    "scan": INFRASTRUCTURE,
    "runtime": (),
}

# The first pass imports the dependencies, whose own side effects the second does not repeat.
PRINT_IMPORT_EFFECTS = """
import importlib, json, os, sys, warnings
from PIL import Image

def import_modules():
    for name in [name for name in sys.modules if name.partition(".")[0] == "hffsl"]:
        del sys.modules[name]
    for name in sys.argv[1:]:
        importlib.import_module(name)

max_pixels = Image.MAX_IMAGE_PIXELS
import_modules()
os.environ.clear()
warnings.resetwarnings()
Image.OPEN.clear()
import_modules()
effects = [*os.environ, *map(repr, warnings.filters), *Image.OPEN]
print(json.dumps(effects + ["MAX_IMAGE_PIXELS"] * (Image.MAX_IMAGE_PIXELS != max_pixels)))
"""
# Exits before the first of the libraries executes, so that none ever runs with telemetry enabled.
PRINT_ENVIRONMENT_AT_IMPORT = """
import json, os, sys

class ExitOnImport:
    def find_spec(self, name, *_):
        if name in {libraries!r}:
            print(json.dumps([name, {{key: os.environ.pop(key, None) for key in {variables!r}}}]))
            sys.stdout.flush()
            os._exit(0)

for key in {variables!r}:
    del os.environ[key]
sys.meta_path.insert(0, ExitOnImport())
"""
TELEMETRY_LIBRARIES = {*MLOPS_PACKAGES, "huggingface_hub", "onnxruntime"}


def run_python(directory, code, *arguments):
    return run_command(directory, sys.executable, "-c", code, *arguments)


def find_module_names(*patterns):
    paths = (file.relative_to(PACKAGE_DIRECTORY.parent) for file in find_source_files(*patterns))
    return {".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in paths}


def assert_defaults_precede_import(directory, code, is_flow=False):
    """Run `code` without the default variables, up to the import of a library with telemetry."""
    libraries, variables = TELEMETRY_LIBRARIES, ENVIRONMENT_DEFAULTS
    if is_flow:
        # The worker imports Prefect first, with the variables that `hffsl worker` has set. DVC
        # reads its variable at the end of a command, not on import.
        libraries = libraries - {"prefect", "dvc"}
        variables = {k: v for k, v in variables.items() if not k.startswith(("PREFECT", "DO_NOT"))}
    prelude = PRINT_ENVIRONMENT_AT_IMPORT.format(libraries=libraries, variables=[*variables])
    library, values = json.loads(run_python(directory, prelude + code))
    assert values == variables, library


@pytest.fixture(scope="module")
def import_graph():
    return grimp.build_graph(
        "hffsl", include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )


@pytest.fixture
def package_copy(unpacked_wheel, tmp_path):
    return shutil.copytree(unpacked_wheel / "hffsl", tmp_path / "hffsl")


@pytest.fixture
def find_changed_digests(unpacked_wheel, monkeypatch, tmp_path):
    """Return a function that names the fingerprints and cache keys that differ for a package."""
    network = make_classifier().network

    def compute_digests(package_directory, cache_directory):
        monkeypatch.setattr("hffsl.utils.hashing.PACKAGE_DIRECTORY", package_directory)
        ImageCache(cache_directory, network.preprocessing).scan_sources()
        [scan_file] = cache_directory.rglob("scan.json")
        return {name: spec.hash_code() for name, spec in STAGES.items()} | {
            "image cache": scan_file.parent.name,
            "scan cache": scan_file.read_text(),
            "embedding cache": hash_network(network),
            "runtime package": hash_code(*RUNTIME_CODE),
        }

    def find_changes(package_directory):
        before = compute_digests(unpacked_wheel / "hffsl", tmp_path / "before")
        after = compute_digests(package_directory, tmp_path / "after")
        return {name for name in before if before[name] != after[name]}

    return find_changes


@pytest.fixture
def make_directory(tmp_path):
    """A directory with the files that `make` needs to create the virtual environment."""
    for name in ("Makefile", ".python-version", "pyproject.toml", "requirements.lock"):
        shutil.copy(REPOSITORY / name, tmp_path)
    (tmp_path / "bin").mkdir()
    for tool in ("make", "cat", "touch"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    return tmp_path


def test_wheel_contains_flows_presets_and_templates(unpacked_wheel):
    templates = (
        *TEMPLATE_FILES,
        "data_docs.j2",
        "format-1/pipeline.yaml",
        "format-1/comments.yaml",
        "format-2/pipeline.yaml",
    )
    expected = ["flows/retrain.py", "config/presets/omniglot.yaml"]
    expected += [f"pipeline/templates/{name}" for name in templates]
    assert [name for name in expected if not (unpacked_wheel / "hffsl" / name).is_file()] == []
    assert not (unpacked_wheel / "flows").exists()
    assert list(unpacked_wheel.rglob("*.pth")) == []


@pytest.mark.parametrize(
    ("file_name", "expected_digests"),
    [
        ("training/objectives/losses.py", MODEL_STAGES),
        ("models/torch_network.py", {*MODEL_STAGES, "embedding cache", "runtime package"}),
        (
            "imaging/decode.py",
            {"validate", *MODEL_STAGES, "image cache", "embedding cache", "runtime package"},
        ),
        ("evaluation/plots.py", {"evaluate"}),
        ("data/checks.py", {"validate"}),
        ("data/archives.py", {"validate", "scan cache", "runtime package"}),
        ("pipeline/stages/split.py", {"split"}),
        ("tracking/promotion.py", {"promote"}),
        ("cli/output.py", set()),
    ],
)
def test_code_change_alters_only_affected_digests(
    file_name, expected_digests, package_copy, find_changed_digests
):
    file = package_copy / file_name
    file.write_text(file.read_text() + "CHANGED = True\n")
    assert find_changed_digests(package_copy) == expected_digests


def test_comment_and_docstring_edits_alter_no_digest(package_copy, find_changed_digests):
    for file in package_copy.rglob("*.py"):
        tree = ast.parse(file.read_bytes())
        for node in ast.walk(tree):
            match node:
                case ast.Expr(ast.Constant(str()) as docstring):
                    docstring.value += " Edited."
        # Unparsing also removes every comment and changes the line numbers.
        file.write_text(f"# A new comment.\n{ast.unparse(tree)}\n")
    assert find_changed_digests(package_copy) == set()


@pytest.mark.parametrize("name", CODE_LISTS)
def test_every_code_pattern_matches_a_file(name):
    assert [pattern for pattern in CODE_LISTS[name] if not find_source_files(pattern)] == []


@pytest.mark.parametrize("name", EXEMPT_MODULES)
def test_code_list_covers_modules_that_it_imports(name, import_graph):
    listed_modules = find_module_names(*CODE_LISTS[name])
    exempt_prefixes = tuple(f"hffsl.{module}." for module in EXEMPT_MODULES[name])
    uncovered_imports = [
        f"{importer} -> {imported}"
        for importer in sorted(listed_modules)
        for imported in import_graph.find_modules_directly_imported_by(importer) - listed_modules
        if imported.startswith("hffsl") and not f"{imported}.".startswith(exempt_prefixes)
    ]
    assert uncovered_imports == []


def test_runtime_code_imports_hffsl_only_in_form_that_bundle_rewrites():
    for file in find_source_files(*RUNTIME_CODE):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("hffsl") for alias in node.names), file
            elif isinstance(node, ast.ImportFrom):
                assert node.module != "hffsl", file


def test_importing_library_changes_no_global_state():
    output = run_python(REPOSITORY, PRINT_IMPORT_EFFECTS, *sorted(find_module_names(*LIBRARY_CODE)))
    assert json.loads(output) == []


def test_fit_needs_neither_git_nor_mlops_packages(tmp_path, monkeypatch):
    write_dataset(tmp_path / "images", base_count=4, novel_count=2, val_count=0)
    overrides = {section: SMALL_PARAMS[section] for section in ("pretrain", "finetune")}
    code = f"import hffsl; print(*hffsl.fit('images', 'glyphs', {overrides!r}).classes[-2:])"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "images"))
    process = run_python_without(MLOPS_PACKAGES, code)
    assert process.stdout == "novel-00 novel-01\n", process.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["images"]


@pytest.mark.parametrize(
    "code",
    [
        "from hffsl.cli.app import main; sys.argv[1:] = ['rollback']; main()",
        "import hffsl; hffsl.load('models:/hffsl/1')",
        "import hffsl; hffsl.load_onnx('model.onnx')",
    ],
)
def test_entry_point_disables_telemetry_before_import(code, workspace):
    assert_defaults_precede_import(workspace.root, code)


@pytest.mark.parametrize(("module", "flow"), [("retrain", "retrain"), ("stages", "validate")])
def test_flow_disables_telemetry_before_import(module, flow, workspace, monkeypatch):
    monkeypatch.setenv("PREFECT_SERVER_EPHEMERAL_ENABLED", "false")
    code = f"""
from hffsl.flows import {module} as module
module.crash_orphaned_runs = lambda *_: None  # It needs a Prefect server.
module.open_workspace = lambda *_: __import__("mlflow")  # As a flow does later.
module.{flow}.fn(os.getcwd())
"""
    assert_defaults_precede_import(workspace.root, code, is_flow=True)


def test_cli_imports_no_heavy_library():
    modules = run_python(REPOSITORY, "import sys, hffsl.cli.app; print(*sys.modules)").split()
    assert not {"torch", "mlflow", "prefect", "pandas", "numpy"} & set(modules)


def test_serving_requirements_cover_serving_imports(import_graph):
    modules = {"hffsl.serving.server", "hffsl.cli.output"}
    modules = modules.union(*map(import_graph.find_upstream_modules, modules))
    own_modules = {name for name in modules if name.startswith("hffsl")}
    requirements = set((REPOSITORY / "requirements-serving.txt").read_text().split())
    distributions = packages_distributions()
    # hffsl.workspace.vcs imports DVC inside functions that only the pipeline calls.
    for name in modules - own_modules - {"dvc", *sys.stdlib_module_names}:
        assert requirements & {d.lower().replace("_", "-") for d in distributions[name]}, name
    code = f"import hffsl.cli.app, {', '.join(sorted(own_modules))}"
    process = run_python_without(("dvc", "prefect", "great_expectations"), code)
    assert process.returncode == 0, process.stderr


def test_dockerfile_uses_existing_make_targets_and_files():
    dockerfile = (REPOSITORY / "Dockerfile").read_text()
    targets = re.findall(r"^RUN make (\S+)", dockerfile, re.MULTILINE)
    assert targets
    run_command(REPOSITORY, "make", "--dry-run", *targets)
    build_context = (REPOSITORY / ".dockerignore").read_text().split()
    for sources in re.findall(r"^COPY (?!--from)(.+) \S+$", dockerfile, re.MULTILINE):
        for source in sources.split():
            assert f"!{source}" in build_context
            assert (REPOSITORY / source).exists()


def test_python_version_is_same_everywhere():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    assert project["project"]["requires-python"].startswith(f">={PYTHON_VERSION},")
    assert project["tool"]["mypy"]["python_version"] == PYTHON_VERSION
    assert project["tool"]["ruff"]["target-version"] == f"py{PYTHON_VERSION.replace('.', '')}"
    assert f"FROM python:{PYTHON_VERSION}-slim" in (REPOSITORY / "Dockerfile").read_text()


def test_lock_names_no_index():
    assert not re.search("://|index", (REPOSITORY / "requirements.lock").read_text())


@pytest.mark.parametrize(
    ("has_uv", "expected_hint"), [(False, "install uv"), (True, f"install Python {PYTHON_VERSION}")]
)
def test_make_reports_missing_tool(has_uv, expected_hint, make_directory):
    tools = make_directory / "bin"
    if has_uv:  # One that finds no interpreter and cannot download one.
        (tools / "uv").symlink_to(shutil.which("false"))
    output = run_command(make_directory, "env", f"PATH={tools}", "make", "test", succeeds=False)
    [message] = re.findall(r"^error: (.*)", output, re.MULTILINE)
    assert message.startswith(expected_hint)


def test_checkout_has_generated_workspace_files(tmp_path):
    assert (REPOSITORY / "dvc.yaml").read_text() == dump_yaml(build_pipeline())
    assert (TEMPLATES / "gitignore").read_text() in (REPOSITORY / ".gitignore").read_text()
    params = load_preset("glyphs")
    write_params(params, tmp_path / "params.yaml")
    assert (REPOSITORY / "params.yaml").read_text() == (tmp_path / "params.yaml").read_text()

"""The documentation is current, its links resolve, and its examples work.

Each page is a scenario: its code blocks run in order, on synthetic images. To stay offline and
fast, the presets get a small untrained backbone and a few training steps; no other setting changes.
A shell command is only parsed if `PARSED_SECTIONS` or `PARSED_COMMANDS` says so. A command or a
code block language that this module does not know fails the test.
"""

import csv
import json
import os
import re
import runpy
import shlex
import shutil
import sys
from contextlib import ExitStack, chdir
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from unittest.mock import MagicMock, patch
from urllib.parse import unquote, urlsplit

import dvc.cli
import pytest
import typer
from markdown_it import MarkdownIt

import hffsl
from hffsl.cli.app import app
from hffsl.config import io as config_io
from hffsl.config.schema import Params, flatten_keys
from hffsl.studies.catalog import STUDIES
from hffsl.workspace.paths import Workspace
from tests.support.commands import REPOSITORY, invoke_cli, run_command, start_process, wait_until
from tests.support.images import make_drawing, write_class
from tests.support.pipelines import reproduce
from tests.support.workspaces import get_registry_state

PAGES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(f"docs/{p.name}" for p in REPOSITORY.glob("docs/*.md")),
]
GUIDE = "docs/guide.md"
MARKDOWN = MarkdownIt("commonmark").enable("table")
PRESET_OVERRIDES = {
    "pretrain": {"backbone": "compact", "pretrained": False, "width": 4, "max_steps": 2},
    "finetune": {"max_steps": 2},
}
# Why the shell blocks below a (page, heading) are only parsed.
PARSED_SECTIONS = {
    (GUIDE, "1. Install"): "downloads packages",
    ("docs/data.md", "ImageNet and Fungi"): "needs a published dataset",
    ("docs/development.md", "Conventions"): "needs a GPU",
    ("docs/operations.md", "Services"): "needs remote services",
    ("docs/operations.md", "Workers"): "needs remote services",
    ("docs/results.md", "Omniglot"): "needs a published dataset",
    ("docs/results.md", "Peers"): "needs a published dataset",
    ("docs/results.md", "Tiny ImageNet"): "needs a published dataset",
    ("docs/results.md", "Photos"): "needs a published dataset",
    ("docs/results.md", "Incremental classes"): "needs a published dataset",
    ("docs/results.md", "The audit"): "needs a published dataset",
    ("docs/results.md", "The promotion gate"): "needs a published dataset",
    ("docs/retraining.md", "Access"): "needs the servers of `hffsl up`",
    ("docs/serving.md", "Docker"): "needs Docker",
    ("docs/studies.md", "Conditions"): "needs a published dataset",
}
# Installations and long-running servers, which are only parsed in any section.
PARSED_COMMANDS = (
    "make ",
    "pip install ",
    "hffsl up",
    "hffsl ui",
    "hffsl review",
    "mlflow models serve ",
)
# Diagrams, directory trees and sample output.
NON_EXECUTABLE_LANGUAGES = ("mermaid", "text")
DOCUMENTED_SERVER_URL = "http://127.0.0.1:8000"


class CodeBlock(NamedTuple):
    heading: str
    language: str
    code: str


def parse_page(path):
    return MARKDOWN.parse(path.read_text("utf-8"))


def read_code_blocks(page):
    tokens, heading = parse_page(REPOSITORY / page), ""
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = tokens[index + 1].content
        elif token.type in ("fence", "code_block"):
            yield CodeBlock(heading, token.info, token.content)


def get_anchors(path):
    """Return the anchors that GitHub generates for the headings of the Markdown file `path`."""
    tokens = parse_page(path)
    titles = (tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def split_commands(script):
    """Yield the words of each command in the shell `script`, without variable assignments."""
    script = re.sub(r"\$\(.*?\)", "SUBSTITUTION", script.replace("\\\n", " "))
    for command in re.split(r"\n|&&", script):
        words = shlex.split(command, comments=True)
        while words and re.match(r"\w+=", words[0]):
            del words[0]
        if words:
            yield words


def parse_options(command, arguments):
    """Parse `arguments` with a Click or Typer `command`, and return the subcommand's parameters."""
    while hasattr(command, "commands"):
        name, *arguments = arguments
        command = command.commands[name]
    return command.make_context(command.name, list(arguments)).params


def validate_overrides(assignments):
    """Raise unless each KEY=A,B of `assignments` is a setting with valid values."""
    for key, values in map(config_io.parse_grid_axis, assignments):
        for value in values:
            config_io.apply_overrides(Params(), {key: value})


def parse_hffsl_command(arguments):
    options = parse_options(typer.main.get_command(app), arguments)
    if preset := options.get("preset"):
        config_io.load_preset(preset)
    if arguments[0] == "study":
        assert options["name"] in STUDIES
    validate_overrides(options.get("axes", []))


def parse_dvc_command(arguments):
    options = dvc.cli.parse_args(arguments)
    validate_overrides(getattr(options, "set_param", []))
    assert arguments[:2] != ["exp", "run"] or options.tmp_dir, "without --temp, DVC resets data/"
    return options


def parse_python_command(arguments):
    if arguments[:2] == ["-m", "pytest"]:
        assert (REPOSITORY / arguments[2]).exists()
        return
    script, script_app = REPOSITORY / arguments[0], typer.Typer()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(script.parent)
        # The module of the peer methods imports the optional extra `benchmarks`.
        monkeypatch.setitem(sys.modules, "peers", MagicMock())
        namespace = runpy.run_path(str(script))
    if "app" not in namespace:
        script_app.command()(namespace["main"])
    parse_options(typer.main.get_command(namespace.get("app", script_app)), arguments[1:])


def check_docker_command(arguments):
    """Check the parts of the command that are hffsl's: the build target and the container's CLI."""
    if "--target" in arguments:
        target = arguments[arguments.index("--target") + 1]
        assert f" AS {target}\n" in (REPOSITORY / "Dockerfile").read_text()
    if "hffsl" in arguments:
        parse_hffsl_command(arguments[arguments.index("hffsl") + 1 :])


def parse_command(words):
    match words:
        case ["hffsl", *arguments]:
            parse_hffsl_command(arguments)
        case ["dvc", *arguments]:
            parse_dvc_command(arguments)
        case ["mlflow", *arguments]:
            parse_options(import_module("mlflow.cli").cli, arguments)
        case ["docker", *arguments]:
            check_docker_command(arguments)
        case ["make", target]:
            assert f"\n{target}:" in (REPOSITORY / "Makefile").read_text()
        case [python, "-m", "venv", _]:
            assert python == f"python{(REPOSITORY / '.python-version').read_text().strip()}"
        case [python, *arguments] if python.startswith("python"):
            parse_python_command(arguments)
        case ["pip", "install", "-r", requirements_file]:
            assert Path(requirements_file).is_file()
        case (
            ["cd" | "source", _]
            | ["export", *_]
            | ["git", "clone", _, _]
            | ["pip", "install", _]
            | ["prefect", "server", "start"]
        ):
            pass  # These take no option, and name nothing that hffsl defines.
        case _:
            pytest.fail(f"no parser for the command {shlex.join(words)!r}")


def run_stage_in_process(_executable, command, *, cwd, env, **_options):
    """Replace DVC's subprocess for a stage, which would spend seconds on imports."""
    with patch.dict(os.environ, env):
        invoke_cli(cwd, *shlex.split(command)[1:])


class PageRunner(ExitStack):
    """Runs the code blocks of a page from `directory`. Exiting stops any server that they start."""

    def __init__(self, directory, empty_store):
        super().__init__()
        self.enter_context(chdir(directory))
        self.empty_store, self.server_url, self.response = empty_store, None, None

    def run_block(self, page, block):
        match block.language:
            case "python":
                exec(compile(block.code, page, "exec"), {})  # noqa: S102
            case "sh":
                run_command(Path.cwd(), "sh", "-n", "-c", block.code)
                is_parsed_section = (page, block.heading) in PARSED_SECTIONS
                for words in split_commands(block.code):
                    is_parsed = is_parsed_section or shlex.join(words).startswith(PARSED_COMMANDS)
                    (parse_command if is_parsed else self.execute_command)(words)
            case "yaml":
                settings = dict(flatten_keys(config_io.parse_yaml(block.code)))
                config_io.apply_overrides(Params(), settings)
            case "json":
                assert get_json_types(json.loads(block.code)) == get_json_types(self.response)
            case "csv":
                check_labels_csv(block.code)
            case language:
                assert language in NON_EXECUTABLE_LANGUAGES, f"{block.heading}: unchecked block"

    def execute_command(self, words):
        directory = Path.cwd()
        match words:
            case ["cd", target]:
                os.chdir(target)
            case ["hffsl", "serve", *options]:
                self.start_server(options)
            case ["hffsl", "init", name, *_]:
                invoke_cli(directory, *words[1:])
                shutil.copy(self.empty_store, name)
            case ["hffsl", *arguments]:
                assert "has no effect" not in invoke_cli(directory, *arguments).stderr
            case ["dvc", "repro"]:
                reproduce(Workspace.find())
            case ["dvc", *arguments]:
                options = parse_dvc_command(arguments)
                with patch("dvc.stage.run._run", run_stage_in_process):
                    assert not options.func(options).do_run(), words
                if arguments[:2] == ["exp", "run"]:  # DVC records only an experiment that succeeds.
                    assert run_command(directory, "git", "for-each-ref", "refs/exps/*/*/*")
            case ["curl", *options, url] if url.startswith(f"{DOCUMENTED_SERVER_URL}/"):
                assert self.server_url, "no earlier command has started a server"
                url = url.replace(DOCUMENTED_SERVER_URL, self.server_url)
                curl = ("curl", "--silent", "--fail", "--noproxy", "*")
                self.response = json.loads(run_command(directory, *curl, *options, url))
            case ["cp" | "python", *_]:
                run_command(directory, *words)
            case _:
                pytest.fail(f"the command {shlex.join(words)!r} is neither executed nor parsed")

    def start_server(self, options):
        """Start `hffsl serve` on a free port, which replaces the default in later commands."""
        log_file, command = Path("serve.log").resolve(), ("hffsl", "serve", *options, "--port", "0")
        log = self.enter_context(log_file.open("w"))
        process = self.enter_context(start_process(Path.cwd(), *command, stdout=log))

        def find_url():
            assert process.poll() is None, log_file.read_text()
            return re.search(r"(http://127\.0\.0\.1:\d+)/predict", log_file.read_text())

        self.server_url = wait_until(find_url)[1]


def get_json_types(value):
    """Return `value` with each scalar replaced by its type."""
    if isinstance(value, dict):
        return {key: get_json_types(item) for key, item in value.items()}
    return [*map(get_json_types, value)] if isinstance(value, list) else type(value)


def check_labels_csv(text):
    """Train on the images that the labels.csv `text` names, and check the model's classes."""
    rows = list(csv.DictReader(text.splitlines()))
    for row in rows:
        write_image(Path("labeled", row["file"]), row["label"])
    Path("labeled/labels.csv").write_text(text)
    assert sorted(hffsl.fit("labeled").classes) == sorted(row["label"] for row in rows)


def write_image(path, label, index=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_drawing(label, index).save(path)


def write_example_files(directory):
    """Write the files that the examples name."""
    for label in ("espresso cup", "teapot", "vase"):
        write_class(directory / "photos", label, image_count=5)
    write_class(directory / "more-photos", "bowl", image_count=5)
    for index, name in enumerate(("photo", "teapot", "teapot-1", "teapot-2"), start=10):
        write_image(directory / f"{name}.jpg", "teapot", index)
    write_image(directory / "kettle.jpg", "kettle")
    (directory / "notes.txt").write_text("not an image")


@pytest.fixture(scope="module", autouse=True)
def shrink_presets(tmp_path_factory):
    directory = tmp_path_factory.mktemp("presets")
    for file in config_io.PRESET_DIRECTORY.glob("*.yaml"):
        preset = config_io.read_yaml(file)
        for section, overrides in PRESET_OVERRIDES.items():
            preset[section] = preset.get(section, {}) | overrides
        (directory / file.name).write_text(json.dumps(preset))
    with patch.object(config_io, "PRESET_DIRECTORY", directory):
        yield


@pytest.fixture(scope="module")
def guide_workspace(tmp_path_factory, empty_store):
    """The workspace at the end of the guide, with `dvc repro` for each run of `hffsl up`."""
    directory = tmp_path_factory.mktemp("guide")
    write_example_files(directory)
    with PageRunner(directory, empty_store) as runner:
        for block in read_code_blocks(GUIDE):
            runner.run_block(GUIDE, block)
            if "hffsl up" in block.code or "data/novel" in block.code:
                reproduce(Workspace.find())
        return Workspace.find()


def test_settings_page_is_current(tmp_path):
    output_file = tmp_path / "settings.md"
    run_command(REPOSITORY, sys.executable, "scripts/settings_page.py", "--output", output_file)
    page = (REPOSITORY / "docs/settings.md").read_text("utf-8")
    assert page == output_file.read_text("utf-8"), "run `python scripts/settings_page.py`"
    for key in config_io.DESCRIPTIONS:
        assert f"| `{key}` |" in page or f"# {key}\n" in page


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    path = REPOSITORY / page
    for token in (child for parent in parse_page(path) for child in parent.children or []):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and not (url := urlsplit(link)).scheme:
            target = path.parent / unquote(url.path) if url.path else path
            assert target.exists(), link
            assert not url.fragment or url.fragment in get_anchors(target), link


def test_each_parsed_section_has_shell_block():
    blocks = ((page, block) for page in PAGES for block in read_code_blocks(page))
    sections = {(page, block.heading) for page, block in blocks if block.language == "sh"}
    assert set(PARSED_SECTIONS) <= sections


def test_guide_ends_with_version_2_as_champion(guide_workspace):
    assert get_registry_state(guide_workspace)[2] == {"champion": 2}


@pytest.mark.parametrize("page", [p for p in PAGES if p != GUIDE and any(read_code_blocks(p))])
def test_examples_work(page, guide_workspace, empty_store, tmp_path):
    """The README starts outside any workspace, and each other page in a copy of the guide's."""
    directory = tmp_path / "shop"
    if page != "README.md":
        for label in ("jug", "plate"):  # `hffsl tune` needs val classes.
            write_class(directory / "data/val", label, image_count=5)
        shutil.copytree(guide_workspace.root, directory, dirs_exist_ok=True)
    write_example_files(directory)
    with PageRunner(directory, empty_store) as runner:
        for block in read_code_blocks(page):
            runner.run_block(page, block)


@pytest.mark.parametrize(
    ("heading", "language", "code"),
    [
        ("Workers", "sh", "hffsl retrain"),
        ("Workers", "sh", "hffsl serve --workers 2"),
        ("Workers", "sh", "hffsl init shop --preset paintings"),
        ("Workers", "sh", "hffsl study baselines"),
        ("Workers", "sh", "dvc exp run --temp -S finetune.rate=0.1"),
        ("Workers", "sh", "dvc repro --everything"),
        ("Workers", "sh", "unknown-program"),
        ("New section", "sh", "unknown-program"),
        ("New section", "yaml", "finetune: {rate: 0.1}"),
        ("New section", "console", "hffsl status"),
    ],
)
def test_invalid_or_unchecked_block_fails(heading, language, code, tmp_path):
    with PageRunner(tmp_path, None) as runner, pytest.raises((Exception, pytest.fail.Exception)):
        runner.run_block("docs/operations.md", CodeBlock(heading, language, code))

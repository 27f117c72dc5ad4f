"""Each step and command has its own options, and no others."""

import ast
import re

import pytest
from msgspec.structs import replace

from tests.harness import ROOT, yolobatch
from yolobatch.cli import COMMANDS, list_command_options
from yolobatch.cli.resolve import build_pipeline, resolve_config
from yolobatch.config.arguments import format_flag
from yolobatch.config.options import Config, Launch, Overwrite, Resources, WorkspaceOptions, list_public_options
from yolobatch.pipeline.completion import CompletionIndex, get_marker_file
from yolobatch.pipeline.graph import STEPS
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.workspace.layout import write_json

SOURCE = ROOT / "src/yolobatch"


# No user sets these. They are the digests of files that options name, the recipe's choices, and a trial's pruning rule.
DERIVED_OPTIONS = {"staged", "chosen_hyp", "chosen_batch_size", "cutoff"}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_goes_stale_with_exactly_the_options_that_it_can_read(name, tmp_path):
    step = STEPS[name]
    pinned = dict.fromkeys(step.after, "fingerprint")
    pipeline = build_pipeline(name, resolve_config({"out": str(tmp_path), "source": str(tmp_path), "pinned": pinned}))
    completion_index, readable_options = (
        CompletionIndex(pipeline),
        vars(pipeline.options[name]).keys() - DERIVED_OPTIONS,
    )
    for output in completion_index.list_required_outputs(step):
        output.write("")
    marker = completion_index.build_marker(step, "", 0, 1, 0)

    def is_done(**stored_options):
        write_json(
            get_marker_file(completion_index.resolve_marker_directory(step)),
            replace(marker, settings=marker.settings | stored_options),
        )
        return CompletionIndex(pipeline).find_marker(name) is not None

    assert is_done()
    assert {option for option in Config.model_fields.keys() - {"staged"} if not is_done(**{option: "other"})} == (
        readable_options
    )
    for option in readable_options if not step.by_content else ():  # downstream steps become stale too
        changed = Pipeline.from_values(name, pipeline.workspace, pipeline.to_values() | {option: "other"})
        assert CompletionIndex(changed).build_marker(step, "", 0, 1, 0).fingerprint != marker.fingerprint, option


@pytest.mark.parametrize("name", STEPS)
def test_a_job_reads_only_its_own_options_and_the_resources_that_it_declares(name):
    """Other tests verify that `Resources` do not affect the results."""
    step, text = STEPS[name], (ROOT / f"jobs/{name}.py").read_text()
    assert f"job: Job[{step.options.__name__}]" in text and "pipeline.options" not in text
    assert set(re.findall(r"\bjob\.resources\.(\w+)", text)) & Resources.model_fields.keys() <= set(step.resources)
    assert set(step.resources) <= {*Resources.model_fields, "shards"}


def test_every_option_is_in_a_fingerprint_or_is_declared_to_change_no_result():
    neutral = {name for kind in (WorkspaceOptions, Launch, Overwrite, Resources) for name in kind.model_fields}
    fingerprinted = {name for step in STEPS.values() for name in step.option_names}
    assert list_public_options().keys() <= neutral | fingerprinted and neutral & fingerprinted == {"precision"}


def test_only_the_command_line_takes_all_options():
    for file in [*SOURCE.rglob("*.py"), *(ROOT / "jobs").glob("*.py")]:
        parameters = (node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.arg))
        config_parameters = [
            node.arg
            for node in parameters
            if node.annotation and re.search(r"\bConfig\b", ast.unparse(node.annotation))
        ]
        assert not config_parameters or file.parent.name in ("cli", "api"), file


ALLOWED_STEP_NAMES = {
    "pipeline/executors/slurm/submit": {"export"},  # sbatch's option of that name
    "cli/status": {"report", "fold"},  # the default target, and a key of its JSON
}


@pytest.mark.parametrize(
    "module",
    [
        *(f"pipeline/{name}" for name in ("pipeline", "completion", "job", "plan", "lease", "executors/local")),
        *(f"pipeline/executors/slurm/{name}" for name in ("submit", "history", "task", "cancel")),
        "cli/status",
    ],
)
def test_generic_code_names_no_step(module):
    """No step name occurs in a comparison, lookup, `match` or constant. The graph's DATASET and MODEL are allowed."""
    nodes = ast.walk(ast.parse((SOURCE / f"{module}.py").read_text()))
    literals = {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert literals & {*STEPS, "pull", "trial", "fold"} <= ALLOWED_STEP_NAMES.get(module, set())


@pytest.mark.parametrize(
    "line",
    [
        "predict --rename a=b",
        "evaluate --conf 0.5",
        "evaluate --epochs 3",
        "export --data d",
        "prepare --img 64",
        "status --no-rect",
        "train --formats onnx",
    ],
)
def test_an_unused_option_is_rejected_on_the_command_line_but_allowed_in_a_config_file(line, tmp_path):
    command, option, value = [*line.split(), "false"][:3]
    key = option.removeprefix("--no-").removeprefix("--")
    yolobatch(*line.split(), "--out", tmp_path).assert_refused(
        f"{option} would have no effect on `yolobatch {command}`"
    )
    (config_file := tmp_path / "config.yaml").write_text(f"{key}: {value}")
    arguments = [command, "--out", tmp_path / "out"]
    assert yolobatch(*arguments, "--config", config_file) == yolobatch(*arguments)
    config_file.write_text(f"{key}: [[invalid]]")  # so the file is read, and the key is known
    yolobatch(*arguments, "--config", config_file).assert_refused(config_file, "cannot be")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_a_commands_own_options_in_groups(command):
    text = yolobatch(command, "--help").assert_succeeded()
    listed = set(re.findall(r"^  (--[a-z0-9-]+)", text, re.MULTILINE))
    assert {name for name in list_public_options() if format_flag(name) in listed} == list_command_options(
        command
    ) and "\nWhere:\n" in text

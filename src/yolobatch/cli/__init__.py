"""The `yolobatch` command. Imports beyond those for argument parsing are deferred until a command runs."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from yolobatch import __version__
from yolobatch.errors import UserError, format_suggestion
from yolobatch.runtime.console import handle_exit_errors

_WORKSPACE_OPTIONS = ("out", "name", "storage_options")
_LAUNCH_OPTIONS = (*_WORKSPACE_OPTIONS, "cluster", "image", "wait", "dry_run")


class Command(NamedTuple):
    help: str
    target: str | None = None  # the step to bring up to date; its options and those of upstream steps are accepted
    options: tuple[str, ...] = _LAUNCH_OPTIONS  # additional options
    takes_model: bool = False  # starts from a finished run or a weights file, and never trains

    @property
    def trains(self) -> bool:
        return "overwrite" in self.options


_TRAINING_OPTIONS, _MODEL_OPTIONS = (*_LAUNCH_OPTIONS, "overwrite"), (*_LAUNCH_OPTIONS, "weights")
_COMPARE_OPTIONS = ("out", "storage_options", "single_cls", "cores", "device", "precision")
_DOCTOR_OPTIONS = (
    *_WORKSPACE_OPTIONS,
    "cluster",
    "image",
    "data",
    "weights",
    "cfg",
    "hyp",
    "anchors",
    "device",
    "gpus",
    "precision",
    "rank_timeout",
)

COMMANDS = {
    "run": Command("all steps: prepare, fit anchors, train, evaluate, export and report", "report", _TRAINING_OPTIONS),
    "prepare": Command("convert and split the labelled images into OUT/dataset", "split"),
    "anchors": Command("fit anchors and write the model's YAML", "anchors", _TRAINING_OPTIONS),
    "train": Command("train, or resume training", "train", _TRAINING_OPTIONS),
    "evaluate": Command(
        "evaluate a run or --weights, on its dataset or on --data", "evaluate", _MODEL_OPTIONS, takes_model=True
    ),
    "export": Command("export a run's best weights, or --weights", "export", _MODEL_OPTIONS, takes_model=True),
    "predict": Command(
        "detect objects in the images and videos of --source", "collect", _MODEL_OPTIONS, takes_model=True
    ),
    "evolve": Command("search for hyperparameters", "evolve", _TRAINING_OPTIONS),
    "crossval": Command("cross-validate: train and evaluate one model per fold", "crossval", _TRAINING_OPTIONS),
    "review": Command(
        "find likely label errors, using a crossval or a run", "review", _MODEL_OPTIONS, takes_model=True
    ),
    "compare": Command("evaluate and rank runs on held-out images that none was trained on", options=_COMPARE_OPTIONS),
    "runs": Command("list the runs, with their state, dataset and best mAP", options=("out", "storage_options")),
    "status": Command("show which steps are done, running or pending, and why one failed", options=_WORKSPACE_OPTIONS),
    "logs": Command("print a run's logs; with --wait, follow them", options=(*_WORKSPACE_OPTIONS, "wait")),
    "cancel": Command(
        "cancel a run's SLURM jobs; training saves a checkpoint first", options=(*_WORKSPACE_OPTIONS, "cluster")
    ),
    "clean": Command("delete cached data that no run needs", options=("out", "storage_options", "dry_run")),
    "demo": Command("generate a small dataset and `run` on it, offline", "report", _TRAINING_OPTIONS),
    "init": Command("write a commented yolobatch.yaml here, and a cluster profile if SLURM is available"),
    "doctor": Command(
        "check storage, weights, SLURM and container image, and run a short GPU job", options=_DOCTOR_OPTIONS
    ),
}


def list_command_options(name: str) -> set[str]:
    """Return the names of the options that the command `name` accepts."""
    from yolobatch.config.options import list_public_options
    from yolobatch.pipeline.graph import MODEL, collect_accepted_options

    if name == "init":  # it writes them to the config file for the other commands
        return set(list_public_options())
    command = COMMANDS[name]
    step_options = (
        collect_accepted_options(command.target, [MODEL] if command.takes_model else []) if command.target else ()
    )
    return {*command.options, *step_options}


def main(argv: Sequence[str] | None = None) -> None:
    with handle_exit_errors():
        name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
        if name in ("--help", "-h", "--version"):
            print(f"yolobatch {__version__}" if name == "--version" else _format_usage())
            return
        if name not in COMMANDS:
            raise UserError(f"{name} is not a command.{format_suggestion(name, COMMANDS)} See yolobatch --help.")
        _dispatch_command(name, _parse_arguments(name, arguments))


def _parse_arguments(name: str, arguments: list[str]) -> dict[str, Any]:
    from yolobatch.config.arguments import Parser

    command = COMMANDS[name]
    parser = Parser(f"yolobatch {name}", command.help, list_command_options(name))
    if command.trains:
        parser.add_argument("--resume", nargs="?", const="", metavar="RUN", help="resume with the run's stored options")
    if command.target or name == "doctor":
        parser.add_argument("--submit", action="store_true", help="submit to SLURM, even without a --cluster profile")
    if command.target and not command.takes_model:
        parser.add_argument("--demo", action="store_true", help="use the demo's dataset and options")
    if name in ("train", "run"):
        parser.add_argument("--evolve", nargs="?", const=300, type=int, metavar="TRIALS", help="same as `evolve`")
        if any(argument.partition("=")[0] == "--evolve" for argument in arguments):
            parser.add_options(list_command_options("evolve") - list_command_options(name))
    if name in ("status", "runs"):
        parser.add_argument("--json", action="store_true", help="print JSON")
    if name == "compare":
        parser.usage = "%(prog)s --out OUT [NAME ...] [options]"
        parser.add_argument("names", nargs="*", metavar="NAME", help="the runs (default: every finished one)")
    return parser.parse_options(arguments)


def _dispatch_command(name: str, cli_options: dict[str, Any]) -> None:
    from yolobatch.cli import clean, commands, runs, site, status
    from yolobatch.config.arguments import merge_config_file

    command, trial_count, as_json = COMMANDS[name], cli_options.pop("evolve", None), cli_options.pop("json", False)
    resume, submit, demo = (
        cli_options.pop("resume", None),
        cli_options.pop("submit", False),
        cli_options.pop("demo", False),
    )
    names = cli_options.pop("names", [])
    user_options = ({"cluster": "default"} if submit else {}) | merge_config_file(cli_options)
    if trial_count is not None:
        user_options, command = (
            user_options | commands.build_search_options(trial_count, user_options),
            COMMANDS["evolve"],
        )
    if command.target:
        with ExitStack() as cleanup:
            user_options = (
                commands.prepare_demo_options(user_options, cleanup) if demo or name == "demo" else user_options
            )
            commands.run_pipeline_command(command, user_options, cli_options, resume)
    elif name == "compare":
        from yolobatch.cli.compare import compare_runs

        # A config file's `single_cls` applies only to training.
        compare_runs(user_options, names, cli_options.get("single_cls", False))
    elif name in ("status", "runs"):
        {"status": status.show_status, "runs": runs.show_runs}[name](user_options, as_json)
    else:
        handlers = {"logs": status.show_logs, "cancel": status.cancel_run_jobs, "clean": clean.clean_workspace}
        (handlers | {"init": site.write_config_files, "doctor": site.run_doctor})[name](user_options)


def _format_usage() -> str:
    command_lines = "\n".join(f"  {name:<10}{command.help}" for name, command in COMMANDS.items())
    return (
        "usage: yolobatch COMMAND --data SOURCE --out OUT [options]\n\n"
        f"Labelled images to a trained, evaluated, exported YOLOv5 detector.\n\n{command_lines}\n\n"
        "A command runs the steps that are missing or stale, and skips the rest.\n"
        "`yolobatch COMMAND --help` lists its options."
    )

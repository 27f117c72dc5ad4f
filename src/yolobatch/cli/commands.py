"""The commands that bring a step up to date."""

import tempfile
import time
from contextlib import ExitStack
from typing import Any

from yolobatch.cli import Command
from yolobatch.cli.inherit import parse_run_path, resolve_model_config, resolve_training_config
from yolobatch.cli.preflight import check_gpus, require_packages
from yolobatch.cli.resolve import build_pipeline, build_workspace, resolve_config
from yolobatch.config.batch_size import describe_useful_gpus
from yolobatch.config.options import Config, Launch, Resources, SearchOptions, TrainOptions
from yolobatch.data.migrations.single_dataset import migrate_workspace
from yolobatch.data.store.publish import relocate_split_lists
from yolobatch.data.store.tiling import count_samples_per_epoch
from yolobatch.demo import DEMO_OPTIONS, write_demo_dataset
from yolobatch.errors import UserError, escape_surrogates, redact_secrets
from yolobatch.models.weights.inputs import InputStager
from yolobatch.pipeline.completion import CompletionIndex
from yolobatch.pipeline.executors.local import run_step_locally
from yolobatch.pipeline.executors.slurm import queue
from yolobatch.pipeline.executors.slurm.history import SubmissionRecord, create_submission_record, print_logs
from yolobatch.pipeline.executors.slurm.profile import Profile, read_profile
from yolobatch.pipeline.executors.slurm.request import PULL
from yolobatch.pipeline.executors.slurm.submit import Submission
from yolobatch.pipeline.graph import DATASET, MODEL, STEPS, Step
from yolobatch.pipeline.lease import Lease
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.pipeline.plan import ExecutionPlan, make_plan
from yolobatch.pipeline.replace import resolve_completion_index, sweep_needs_replacement
from yolobatch.pipeline.run_metadata import has_training_state
from yolobatch.pipeline.tiling import read_run_tiling
from yolobatch.runtime.console import capture_messages, log
from yolobatch.storage import Location
from yolobatch.sweeps.hyperparameter_search.space import validate_search_space
from yolobatch.workspace.layout import read_json

_RESULT_PATHS = {
    "split": {"Dataset:": "dataset/data.yaml", "Audit:": "dataset/audit.html"},
    "anchors": {"Anchors:": "anchors.json"},
    "report": {"Report:": "report.html"},
    "evolve": {"Best:": "hyp_evolve.yaml", "Trials:": "evolve.html"},
    "crossval": {"Scores:": "crossval.json"},
    "review": {"Suspects:": "review.html", "To label:": "review"},
}


def run_pipeline_command(
    command: Command, user_options: dict[str, Any], cli_options: dict[str, Any], resume: str | None
) -> SubmissionRecord | None:
    """Run or submit the steps that `command` needs. Return the submission record if jobs remain in the queue."""
    assert command.target
    if resume is not None:
        user_options = user_options | parse_run_path(resume, user_options)
    workspace, profile = build_workspace(config := resolve_config(user_options)), _resolve_profile(config)
    migrate_workspace(workspace, config.dry_run)
    inputs = InputStager(workspace)
    if command.takes_model:
        config = resolve_model_config(command.target, user_options, cli_options, inputs)
    elif command.trains:
        config = resolve_training_config(command.target, user_options, resume is not None, inputs)
    launch, full_pipeline = Launch.from_options(config), build_pipeline(command.target, config)
    pipeline, steps, _ = plan = make_plan(full_pipeline, at_source="data" in user_options or command.takes_model)
    submission = Submission(pipeline, Resources.from_options(config), launch, profile) if profile else None
    _check_plan(plan, submission)

    if not launch.dry_run and STEPS[DATASET] in full_pipeline.steps and (steps or not command.trains):
        relocate_split_lists(workspace)
    if not steps:
        log.info("Up to date: nothing to do.")
    elif launch.dry_run:
        _print_plan(full_pipeline, steps, submission)
        return None
    elif not submission:
        _run_locally(plan, config, inputs)
    else:
        submission_record = _submit_plan(plan, config, inputs, submission)
        if not launch.wait:
            log.info(f"Follow it with `yolobatch status` and `yolobatch logs`. Logs: {submission.log_directory}")
            return submission_record
        _wait_for_jobs(submission_record, pipeline, steps)
    _log_result_paths(pipeline)
    return None


def _resolve_profile(launch: Launch) -> Profile | None:
    if launch.image not in (None, "none") and launch.cluster is None:
        raise UserError("--image is for jobs on a cluster. Add --cluster, or start yolobatch inside the container.")
    return None if launch.cluster is None else read_profile(launch.cluster)


def _check_plan(plan: ExecutionPlan, submission: Submission | None) -> None:
    pipeline = plan.pipeline
    if isinstance(options := pipeline.options[pipeline.target], SearchOptions):
        validate_search_space(options)
    if pipeline.step.children:
        sweep_needs_replacement(CompletionIndex(pipeline))  # raises without --overwrite
    if not (submission and submission.container):
        require_packages(plan.steps, pipeline)


def _run_locally(plan: ExecutionPlan, config: Config, inputs: InputStager) -> None:
    resources = Resources.from_options(config)
    if any(step.gpus != "none" or step.children for step in plan.steps):
        check_gpus(resources)
    with Lease(plan.steps, plan.pipeline, can_reuse_jobs=False) as lease:
        _stage_inputs(plan, config, inputs)
        _run_local_steps(plan, resources, Launch.from_options(config), lease)


def _submit_plan(plan: ExecutionPlan, config: Config, inputs: InputStager, submission: Submission) -> SubmissionRecord:
    queue.require_slurm()
    with Lease(plan.steps, plan.pipeline, can_reuse_jobs=True) as lease:
        _stage_inputs(plan, config, inputs)
        log.info(submission.describe_environment())
        _log_useful_gpus(plan, Resources.from_options(config).ranks)
        return submission.submit_steps(plan.steps, lease)


def _log_useful_gpus(plan: ExecutionPlan, ranks: int) -> None:
    """Log a hint if some of the `ranks` GPUs cannot shorten the run.

    The number of samples per epoch is known only after the anchors step has chosen the tiling.
    """
    pipeline, sample_count = plan.pipeline, None
    if STEPS[MODEL] not in plan.steps or has_training_state(pipeline.workspace):
        return
    options = TrainOptions.from_options(pipeline.options[MODEL])
    if STEPS["anchors"] not in plan.steps and (dataset := CompletionIndex(pipeline).get_dataset()):
        tiling = read_run_tiling(pipeline.workspace)
        sample_count = count_samples_per_epoch(dataset.read_audit()["images"]["train"], options.img_size, tiling)
    if message := describe_useful_gpus(options, sample_count, ranks):
        log.info(message)


def _stage_inputs(plan: ExecutionPlan, config: Config, inputs: InputStager) -> None:
    trains = any(step.gpus == "all" or step.children for step in plan.steps)
    inputs.stage_files(config.staged.get("weights") if trains else None)
    if trains and (dataset := CompletionIndex(plan.pipeline).get_dataset()):
        log.info(f"Using {dataset.format_summary()}.")


def _print_plan(pipeline: Pipeline, steps: list[Step], submission: Submission | None) -> None:
    if submission:
        log.info(submission.describe_environment())
    pull_steps = [PULL] if submission and submission.has_pull_job else []
    for step in pull_steps + pipeline.steps:
        action = (
            "done"
            if step not in pull_steps + steps
            else submission.describe_request(step)
            if submission
            else "run here"
        )
        log.info(f"{step.name:<9} {action}")


def _wait_for_jobs(submission_record: SubmissionRecord, pipeline: Pipeline, steps: list[Step]) -> None:
    submission_record = print_logs(submission_record, pipeline.workspace, follow=True)
    if unfinished := [
        step.name
        for step in steps
        if not resolve_completion_index(pipeline.with_target(step.name)).find_marker(step.name)
    ]:
        name = (
            PULL.name
            if PULL.name in submission_record.jobs and not submission_record.has_succeeded(PULL.name)
            else unfinished[0]
        )
        raise UserError(
            f"The {name} step (job {submission_record.jobs[name][-1]}) did not finish, so the steps after it were "
            f"cancelled: {submission_record.find_failure_reason(name) or 'it never started.'}\n"
            f"Logs are in {submission_record.log_folder}/{name}. Submitting again resumes from that step."
        )


def _run_local_steps(plan: ExecutionPlan, resources: Resources, launch: Launch, lease: Lease) -> None:
    pipeline, steps, listing = plan
    workspace, submission_record, remaining_steps = (
        pipeline.workspace,
        create_submission_record(pipeline, launch.shards),
        list(steps),
    )
    submission_record.write(workspace)
    with capture_messages() as lines:
        try:
            while remaining_steps:
                run_step_locally(pipeline.with_target(remaining_steps[0].name), resources, launch.shards, listing)
                if (
                    remaining_steps.pop(0).scope == "dataset"
                    and remaining_steps
                    and remaining_steps[0].scope != "dataset"
                ):
                    # Whether the run's data has changed is known only after the dataset steps.
                    pipeline, remaining_steps[:], listing = make_plan(pipeline, at_source=False)
                lease.restrict_to_steps(remaining_steps, pipeline)
        except Exception as error:
            lines.append(
                submission_record.failures.setdefault(
                    (remaining_steps or steps)[0].name, escape_surrogates(redact_secrets(str(error)))
                )
            )
            submission_record.write(workspace)
            raise
        finally:
            if steps[-1].scope == "run" and workspace.run_state.exists():
                (workspace.run / f"logs/local-{time.strftime('%Y%m%d-%H%M%S')}.log").write("\n".join([*lines, ""]))


def _log_result_paths(pipeline: Pipeline) -> None:
    completion_index = resolve_completion_index(pipeline)
    if completion_index.workspace is not pipeline.workspace:
        log.info(
            f"{pipeline.workspace.run} keeps its model and anchors until `train --overwrite` has finished with these."
        )
    target, completed_steps, workspace = (
        pipeline.target,
        {step.name for step in pipeline.steps},
        completion_index.workspace,
    )
    if "evaluate" in completed_steps:
        metrics = read_json(workspace.run / "metrics.json")
        log.info(f"Score:    mAP50 {metrics['map50']:.3f}, mAP50-95 {metrics['map50_95']:.3f} on {metrics['split']}")
    outputs = [("Model:", workspace.best_weights)] if "train" in completed_steps else []
    if "export" in completed_steps:
        outputs += [("Export:", file) for file in completion_index.list_required_outputs(STEPS["export"])]
    if pipeline.step.scope == "source":
        outputs.append(("Results:", results := workspace.get_prediction_directory(pipeline.options[target].source)))
        if prelabels_directory := pipeline.options[target].prelabels_directory:
            outputs.append(("To label:", results / prelabels_directory))
    directory = workspace.out if pipeline.step.is_shared else workspace.run
    for label, file in outputs + [(label, directory / path) for label, path in _RESULT_PATHS.get(target, {}).items()]:
        log.info(f"{label:<10}{file}")


def build_search_options(trial_count: int, user_options: dict[str, Any]) -> dict[str, int]:
    """Return the options equivalent to `--evolve TRIALS`: enough generations for `trial_count` trials."""
    return {"generations": -(-trial_count // resolve_config({"out": "-"} | user_options).population)}


def prepare_demo_options(user_options: dict[str, Any], cleanup: ExitStack) -> dict[str, Any]:
    user_options = {**DEMO_OPTIONS, **user_options}
    if "data" not in user_options:
        directory = build_workspace(config := resolve_config(user_options)).out / "source"
        if not config.dry_run:
            write_demo_dataset(directory)
        elif not directory.exists():  # planning needs a source, and a dry run writes nothing into OUT
            directory = Location.from_url(cleanup.enter_context(tempfile.TemporaryDirectory()))
            write_demo_dataset(directory, count=1)
            return user_options | {"data": directory.url}
        log.info(f"Using the demo dataset of generated shapes, in {directory}.")
        user_options["data"] = directory.url
    return user_options

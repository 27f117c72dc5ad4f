"""One trial of a hyperparameter search: a standard training run in a subdirectory of the search's run directory."""

from yolobatch.config.options import JobContext, Resources, SearchOptions
from yolobatch.errors import UserError
from yolobatch.evaluation.results import compute_fitness, is_below_cutoff, read_results
from yolobatch.models.weights.inputs import InputStager
from yolobatch.pipeline.child_runs import train_child
from yolobatch.pipeline.outputs import initialize_run_checksums
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.pipeline.sweep_state import CHILD_HYP, get_child_workspace, get_result_file, read_plan
from yolobatch.runtime.console import log
from yolobatch.sweeps.hyperparameter_search.search import SEARCH, SearchPlan, compute_pruning_epoch, format_hyp_yaml
from yolobatch.sweeps.hyperparameter_search.strategy import TrialResult
from yolobatch.workspace.layout import write_json


def run_trial(search: Pipeline, resources: Resources, context: JobContext, trial_index: int) -> None:
    options: SearchOptions = search.options[search.target]
    workspace, plan = search.workspace, read_plan(SEARCH, search.workspace, SearchPlan)
    if not plan or trial_index >= len(plan.generations) * options.population:
        raise UserError(f"Trial {trial_index} has not been planned. Run this step with --select first.")
    trial = plan.generations[trial_index // options.population][trial_index % options.population]
    initialize_run_checksums(trial_workspace := get_child_workspace(SEARCH, workspace, f"{trial_index:03d}"))
    (hyp_file := trial_workspace.run / CHILD_HYP).write(format_hyp_yaml(trial))
    inputs = InputStager(trial_workspace)
    overrides: dict[str, object] = {
        "hyp": hyp_file.url,
        "staged": options.staged | {"hyp": inputs.read_option_file("hyp", hyp_file.url)},
        "cutoff": trial.cutoff,
    }
    overrides |= {"notest": False, "nosave": True, "chosen_batch_size": plan.settings.get("chosen_batch_size")}
    inputs.stage_files(None)
    log.info(f"Trial {trial_index}, of generation {trial_index // options.population}.")
    try:
        train_child(search, trial_workspace, plan.dataset, overrides, resources, context)
    except UserError as error:
        log.info(f"Trial {trial_index} failed: {error}")
        result = TrialResult("failed", cause=str(error))
    else:
        rows = read_results(trial_workspace.run / "results.csv")
        best, early_fitness = (
            max(rows, key=compute_fitness),
            max(map(compute_fitness, rows[: compute_pruning_epoch(options)])),
        )
        stopped = len(rows) < options.epochs and is_below_cutoff(rows, trial.cutoff)
        metrics = float(best["map50"]), float(best["map50_95"])
        result = TrialResult(
            "stopped" if stopped else "finished", compute_fitness(best), early_fitness, len(rows), *metrics
        )
    write_json(get_result_file(SEARCH, workspace, trial_index), result)
    # The checkpoints and weights of hundreds of trials would exhaust a disk quota.
    for file in (*trial_workspace.checkpoints, trial_workspace.run / "weights"):
        file.remove()

"""The state of a hyperparameter search in OUT. Each generation's plan and each trial's result is written once."""

import csv
import io
import math
from collections.abc import Sequence

import msgspec
import yaml
from msgspec import Struct

from yolobatch.config.options import SearchOptions
from yolobatch.data.store.tiling import choose_tiling
from yolobatch.errors import UserError
from yolobatch.models.weights.inputs import resolve_model_spec
from yolobatch.pipeline.completion import CompletionIndex
from yolobatch.pipeline.graph import STEPS
from yolobatch.pipeline.run_metadata import RunMetadata, get_source_signature
from yolobatch.pipeline.sweep_state import get_result_file, get_results_directory, read_plan, write_plan
from yolobatch.runtime.console import log
from yolobatch.sweeps.hyperparameter_search.space import build_search_space, decode_point, validate_search_space
from yolobatch.sweeps.hyperparameter_search.strategy import (
    Generation,
    TrialResult,
    compute_pruning_threshold,
    propose_points,
)
from yolobatch.training.defaults import resolve_auto_options
from yolobatch.training.recipe import build_recipe
from yolobatch.workspace.layout import Workspace, write_json

SEARCH = STEPS["evolve"]


class Trial(Struct):
    number: int
    point: list[float]
    hyp: dict[str, float]
    cutoff: tuple[int, float] | None


class SearchPlan(RunMetadata, kw_only=True):
    genes: list[str]
    generations: list[list[Trial]]


def compute_pruning_epoch(options: SearchOptions) -> int:
    return math.ceil(options.epochs / 3)


def select_trials(
    options: SearchOptions, completion_index: CompletionIndex, ranks: int, ended_trials: Sequence[int]
) -> tuple[SearchPlan, dict[int, TrialResult], list[int]]:
    """Collect the results of the `ended_trials`, and plan the next generation if the current one is complete.

    Return the plan, the results by trial index, and the indices of the trials to run.
    """
    workspace, dataset = completion_index.workspace, completion_index.get_dataset()
    assert dataset
    validate_search_space(options)
    stored, manifest = read_plan(SEARCH, workspace, SearchPlan), dataset.load_manifest(options.single_cls)
    tiling, _ = choose_tiling(manifest, options)
    spec = resolve_model_spec(options, workspace).model_copy(update={"nc": len(manifest.classes)})
    resolved_options = resolve_auto_options(
        options, stored.settings if stored else None, dataset, lambda: spec, tiling, ranks
    )
    options = options.model_copy(update=resolved_options)
    recipe = build_recipe(options, workspace, manifest, spec, tiling)
    initial_hyp = recipe.hyp.model_copy(update={"warmup_epochs": recipe.warmup_steps / recipe.steps_per_epoch})
    search_space = build_search_space(initial_hyp, options, spec.task.uses_anchors)
    settings = completion_index.pipeline.to_serialized_options() | resolved_options
    names, source = [parameter.name for parameter in search_space], get_source_signature(completion_index)
    plan = stored or SearchPlan(settings=settings, dataset=dataset.id, source=source, genes=names, generations=[])

    for index in ended_trials:
        if not (file := get_result_file(SEARCH, workspace, index)).exists():
            write_json(file, TrialResult("failed", cause="its job ended early; see its log"))
    directory = get_results_directory(SEARCH, workspace)
    indices = [int(name.removesuffix(".json")) for name in directory.list_names() if name.endswith(".json")]
    files = [get_result_file(SEARCH, workspace, index) for index in indices]
    decoded = directory.map(lambda file: msgspec.json.decode(file.read(), type=TrialResult), files)
    results = dict(zip(indices, decoded, strict=True))

    last_indices = [trial.number for trial in plan.generations[-1]] if plan.generations else []
    pending = [index for index in last_indices if index not in results]
    if last_indices and not pending and all(results[index].state == "failed" for index in last_indices):
        for index in last_indices:  # the hyperparameters are unlikely to be the cause, so the trials are retried
            get_result_file(SEARCH, workspace, index).remove()
        raise UserError(
            f"Every trial of generation {len(plan.generations) - 1} failed: {results[last_indices[0]].cause}"
        )
    if not pending and len(plan.generations) < options.generations:
        past_generations: list[Generation] = [
            [(t.point, results[t.number]) for t in trials] for trials in plan.generations
        ]
        points = propose_points(past_generations, len(search_space), options.population, options.seed).tolist()
        cutoff = (
            (compute_pruning_epoch(options), compute_pruning_threshold(past_generations))
            if options.stop_early and past_generations
            else None
        )
        values = initial_hyp.model_dump(exclude_none=True)
        plan.generations.append(
            [
                Trial(index, point, values | (decode_point(search_space, point) if index else {}), cutoff)
                for index, point in enumerate(points, len(past_generations) * options.population)
            ]
        )
        write_plan(SEARCH, workspace, plan)
        pending = [trial.number for trial in plan.generations[-1]]
    if results:
        _write_search_results(plan, results, workspace)
    return plan, results, pending


def build_trial_rows(plan: SearchPlan, results: dict[int, TrialResult]) -> list[dict[str, object]]:
    """Return one `evolve.csv` row for each trial that has a result."""
    return [
        {"trial": trial.number, "generation": generation, "state": result.state, "epochs": result.epochs}
        | {name: round(getattr(result, name), 5) for name in ("fitness", "map50", "map50_95")}
        | {name: trial.hyp[name] for name in plan.genes}
        for generation, trials in enumerate(plan.generations)
        for trial in trials
        if (result := results.get(trial.number))
    ]


def _write_search_results(plan: SearchPlan, results: dict[int, TrialResult], workspace: Workspace) -> None:
    rows, buffer = build_trial_rows(plan, results), io.StringIO()
    writer = csv.DictWriter(buffer, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    (workspace.run / "evolve.csv").write(buffer.getvalue())
    trials = [trial for trials in plan.generations for trial in trials if trial.number in results]
    best = max(trials, key=lambda trial: results[trial.number].sort_key)
    summary = f"Trial {best.number}, the best of {len(trials)}: fitness {results[best.number].fitness:.4f}"
    (workspace.run / "hyp_evolve.yaml").write(f"# {summary}\n{format_hyp_yaml(best)}")
    log.info(f"{summary}.")


def format_hyp_yaml(trial: Trial) -> str:
    return yaml.safe_dump(trial.hyp, sort_keys=False)

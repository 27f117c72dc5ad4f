from collections.abc import Sequence

from yolobatch.cli.step import main
from yolobatch.config.options import SearchOptions
from yolobatch.pipeline.child_runs import run_waves
from yolobatch.pipeline.completion import CompletionIndex
from yolobatch.pipeline.job import Job
from yolobatch.report.search import render_search_page
from yolobatch.sweeps.hyperparameter_search.search import build_trial_rows, select_trials
from yolobatch.sweeps.hyperparameter_search.trial import run_trial


def run(job: Job[SearchOptions]) -> str:
    """Search for hyperparameters. With --children, only train those trials; with --select, only select the next."""

    def select_next_trials(completion_index: CompletionIndex, ended_trials: Sequence[int]) -> list[int]:
        plan, results, trials = select_trials(job.options, completion_index, job.resources.ranks, ended_trials)
        if results:
            page = render_search_page(job.workspace.name, build_trial_rows(plan, results), plan.genes)
            (completion_index.workspace.run / "evolve.html").write(page)
        return trials

    return run_waves(
        job,
        select_next_trials,
        lambda completion_index, index: run_trial(completion_index.pipeline, job.resources, job.context, index),
    )


if __name__ == "__main__":
    main("evolve", run)

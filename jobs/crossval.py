from yolobatch.cli.step import main
from yolobatch.config.options import CrossvalOptions
from yolobatch.pipeline.child_runs import run_waves
from yolobatch.pipeline.job import Job
from yolobatch.sweeps.cross_validation.fold import run_fold
from yolobatch.sweeps.cross_validation.selection import select_folds


def run(job: Job[CrossvalOptions]) -> str:
    """Cross-validate. With --children, only train and evaluate those folds; with --select, only plan or pool them."""
    return run_waves(
        job,
        lambda completion_index, ended_folds: select_folds(job.options, completion_index, ended_folds),
        lambda completion_index, fold: run_fold(completion_index.pipeline, job.resources, job.context, fold),
    )


if __name__ == "__main__":
    main("crossval", run)

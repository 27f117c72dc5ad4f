"""The step graph, shared by the command line, the local executor and the SLURM executor."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from yolobatch.config.export_formats import list_export_paths
from yolobatch.config.options import (
    AnchorOptions,
    CrossvalOptions,
    EvaluateOptions,
    ExportOptions,
    Options,
    PredictOptions,
    Resources,
    ReviewOptions,
    SearchOptions,
    SourceOptions,
    SplitOptions,
    TileOptions,
    TrainOptions,
    list_public_options,
)

# The two steps that a command can pin. Pinning a step also skips its upstream steps.
DATASET, MODEL = "split", "train"
FOLDS = "crossval"  # a cross-validation that is used as the model is pinned as crossval/FINGERPRINT


@dataclass(frozen=True)
class Step:
    name: str  # its entry point is yolobatch.jobs.NAME
    after: tuple[str, ...] = ()  # dependencies: the step becomes stale when one of them changes
    uses: tuple[str, ...] = ()  # cache steps: required to run it, but not part of its fingerprint
    options: type[Options] = Options  # the options that affect its result
    resources: tuple[str, ...] = ()  # the other options that it reads
    outputs: tuple[str, ...] = ()  # relative to its scope's directory; the step reruns if one is missing
    resolve_outputs: Callable[[Any], list[str]] | None = None  # computes `outputs` from its options
    extra_outputs: tuple[str, ...] = ()  # other files and directories that it writes to the run directory
    # What its results belong to: the dataset, a dataset version at one image size, a run, or a prediction source.
    scope: Literal["dataset", "version", "run", "source"] = "run"
    array: bool = False
    gpus: Literal["none", "one", "all"] = "none"
    needs_torch: bool = False
    by_content: bool = False  # downstream steps become stale only if its result changes, not on every rerun
    lists_source: bool = False  # its module has `listing` and `check`; a changed listing makes it stale
    builds_model: bool = False  # its outputs are part of the model, so --overwrite writes them to a replacement
    takes_folds: bool = False  # accepts a cross-validation instead of a model
    children: "Step | None" = None  # for a sweep, the array step that runs each wave of child runs
    title: str = ""  # the name of the sweep in messages
    extendable: tuple[str, ...] = ()  # options that may change without invalidating the existing child runs
    part_of: str | None = None  # for a child step, the name of its sweep step

    @property
    def option_names(self) -> list[str]:
        """The names of the options in the step's fingerprint."""
        return list(list_public_options(self.options))

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.after + self.uses

    @property
    def is_shared(self) -> bool:
        """Whether all runs in an OUT share the step's results."""
        return self.scope in ("dataset", "version")

    @property
    def shared_outputs(self) -> list[str]:
        """The outputs that the step may write to directories that also hold the user's files."""
        return [name for name in (*self.outputs, *self.extra_outputs) if not name.startswith(".")]


def _list_collect_outputs(options: PredictOptions) -> list[str]:
    return ["detections.json", "images.json", *filter(None, [options.prelabels_directory])]


_ARRAY_RESOURCES, _TRAINING_RESOURCES = ("shards", "workers", "cores", "memory_mb"), tuple(Resources.model_fields)

# fmt: off
TRIAL = Step("trial", part_of="evolve", array=True, gpus="all")
FOLD = Step("fold", part_of="crossval", array=True, gpus="all")

STEPS = {step.name: step for step in (
    Step("index", options=SourceOptions, scope="dataset", lists_source=True),
    Step("convert", ("index",), options=SourceOptions, resources=_ARRAY_RESOURCES, scope="dataset", array=True),
    Step("split", ("convert",), options=SplitOptions, scope="dataset", by_content=True,
         outputs=("dataset/data.yaml", "dataset/images", "dataset/labels", "dataset/audit.json", "dataset/audit.html")),
    Step("anchors", ("split",), options=AnchorOptions, needs_torch=True, builds_model=True,
         outputs=("anchors.json", "model.yaml"), extra_outputs=("anchors.txt", "anchors.svg")),
    Step("pack", ("split",), options=TileOptions, resources=_ARRAY_RESOURCES, scope="version", array=True),
    Step("train", ("anchors",), uses=("pack",), options=TrainOptions, resources=_TRAINING_RESOURCES, gpus="all",
         needs_torch=True, by_content=True, builds_model=True,
         outputs=("weights/best.safetensors", "weights/last.safetensors", "results.csv"),
         extra_outputs=("config.yaml", "split.txt", "train_batch.jpg", "tensorboard")),
    Step("evaluate", ("train", "split"), uses=("pack",), options=EvaluateOptions, resources=("cores", "device"),
         gpus="one", needs_torch=True, extra_outputs=("evaluations",),
         outputs=("metrics.json", "detections.json", "ground_truth.json", ".yolobatch/evaluate/mistakes.json")),
    Step("export", ("train",), options=ExportOptions, resources=("cores",), needs_torch=True, extra_outputs=("export",),
         resolve_outputs=list_export_paths),
    Step("report", ("evaluate", "export"), outputs=("report.html",)),

    Step("evolve", ("split",), uses=("pack",), options=SearchOptions, resources=_TRAINING_RESOURCES, needs_torch=True,
         children=TRIAL, title="search", extendable=("generations",),
         outputs=("evolve.csv", "hyp_evolve.yaml", "evolve.html")),
    Step("crossval", ("split",), uses=("pack",), options=CrossvalOptions, resources=_TRAINING_RESOURCES,
         needs_torch=True, children=FOLD, title="cross-validation",
         outputs=("crossval.json", "folds/detections.json", "folds/ground_truth.json")),
    Step("review", ("train", "split"), uses=("pack",), options=ReviewOptions, resources=("cores", "device"),
         gpus="one", needs_torch=True, takes_folds=True, outputs=("review.json", "review.html", "review")),

    Step("scan", ("train",), options=PredictOptions, scope="source", lists_source=True),
    Step("predict", ("scan",), options=PredictOptions, resources=("shards", "cores", "memory_mb", "device"),
         scope="source", array=True, gpus="one", needs_torch=True),
    Step("collect", ("predict",), options=PredictOptions, scope="source", resolve_outputs=_list_collect_outputs),

    Step("probe", options=SourceOptions, resources=("device", "gpus", "precision", "rank_timeout"), gpus="all",
         needs_torch=True),
)}
# fmt: on


def list_steps_up_to(target: str, pinned: Collection[str] = (), with_caches: bool = True) -> list[Step]:
    """Return `target` and its upstream steps in topological order. The traversal stops at `pinned` steps."""
    required, ordered = {target}, []
    for name, step in reversed(STEPS.items()):
        if name in required and name not in pinned:
            ordered.append(step)
            required.update(step.inputs if with_caches else step.after)
    return ordered[::-1]


def get_model_step(pinned: Mapping[str, str]) -> Step:
    return STEPS[FOLDS if pinned.get(MODEL, "").startswith(f"{FOLDS}/") else MODEL]


def list_fingerprint_options(target: str, pinned: Collection[str] = ()) -> list[str]:
    return list(dict.fromkeys(name for step in list_steps_up_to(target, pinned) for name in step.option_names))


def collect_accepted_options(target: str, pinned: Collection[str] = ()) -> set[str]:
    """Return the names of all options that `target` and its upstream steps read, up to the `pinned` ones."""
    return {name for step in list_steps_up_to(target, pinned) for name in (*step.option_names, *step.resources)}

"""The images that a model was trained on, including those of every run that it was fine-tuned from."""

import numpy as np

from yolobatch.config.options import WeightsOptions
from yolobatch.data.splitting.signatures import compute_signatures, merge_signatures, read_thumbnails
from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import compute_image_keys
from yolobatch.evaluation.selection import TrainingImageHashes, find_training_hashes, get_signatures
from yolobatch.models.weights.files import Weights
from yolobatch.models.weights.inputs import ModelReference
from yolobatch.pipeline.completion import read_last_marker
from yolobatch.pipeline.graph import MODEL
from yolobatch.pipeline.run_metadata import read_run_metadata
from yolobatch.workspace.layout import Workspace


def read_weights_with_hashes(model: ModelReference, workspace: Workspace) -> Weights:
    """Read the weights of `model`, with its training image hashes in `seen`.

    If an older release wrote no `seen`, it is reconstructed from the weights' run and that run's ancestors.
    """
    weights = model.read_weights()
    if weights.seen is None:
        run = _find_source_run(model.file.name, workspace) if model.is_file else workspace
        keys, visited = [], set()
        while run and run.name not in visited and (metadata := read_run_metadata(run)):
            visited.add(run.name)
            if (dataset := Dataset(run, metadata.dataset)).exists():
                keys.append(compute_image_keys(dataset.load_manifest().select_split("train")))
            run = _find_source_run(metadata.settings["staged"].get("weights", ""), workspace)
        weights.seen = np.unique(np.concatenate(keys)) if keys else None
    return weights


def read_starting_weights(options: WeightsOptions, workspace: Workspace) -> Weights | None:
    if not options.weights or not (staged_copy := workspace.inputs / options.staged["weights"]).exists():
        return None  # a resumed run has these hashes in its checkpoint
    return read_weights_with_hashes(ModelReference(staged_copy, is_file=True), workspace)


def collect_training_images(options: WeightsOptions, dataset: Dataset) -> TrainingImageHashes:
    """Return the hashes of the train split, the initial weights' training images, and their duplicates in val."""
    records = dataset.load_manifest().select_split("train")
    keys, signatures = compute_image_keys(records), compute_signatures(records, read_thumbnails(dataset, records))
    weights = read_starting_weights(options, dataset.workspace)
    if weights and weights.seen is not None:
        # Match the weights that this run writes, so that validation and `evaluate` use the same images.
        weights.seen_signatures = signatures = merge_signatures(signatures, get_signatures(weights, dataset.workspace))
        weights.seen = np.union1d(keys, weights.seen)
        keys = np.asarray(find_training_hashes(weights, dataset, "val"))
    return TrainingImageHashes(keys, signatures)


def _find_source_run(staged_copy: str, workspace: Workspace) -> Workspace | None:
    """Return the run that wrote the weights `staged_copy`, or None.

    A staged file is named by its digest, which is also the fingerprint of the train step that wrote it.
    """
    for name in (workspace.out / "runs").list_names():
        run = Workspace(workspace.out.url, name)
        if (
            run.run_metadata.exists()
            and (marker := read_last_marker(MODEL, run))
            and staged_copy == f"{marker.fingerprint}.weights"
        ):
            return run
    return None

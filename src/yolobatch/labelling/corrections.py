"""The outputs of `review`: serialized label issues, and their images with corrected labels for a labelling tool."""

from collections import defaultdict
from typing import Any

import numpy as np

from yolobatch.data.discovery.source import get_suffix
from yolobatch.data.formats.pairing import get_stem
from yolobatch.data.formats.writers import WRITERS, LabelledImage, encode_label_files, make_unique_stems
from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.labelling.issues import LabelIssue
from yolobatch.runtime.console import log
from yolobatch.structures.instances import IgnoreFlag, Instances
from yolobatch.workspace.buffered_files import BufferedFiles
from yolobatch.workspace.managed_directory import ManagedDirectory, make_conflict_error

_CONFLICT_HINT = "Move or rename that directory to keep your work. The same command then repeats the review."


def serialize_label_issues(
    issues: list[LabelIssue], records: list[ImageRecord], classes: list[str], dataset: Dataset, names: dict[int, str]
) -> list[dict[str, Any]]:
    """Return the rows of review.json. `names` maps an image index to the name of its exported file."""
    provenance, rows = dataset.read_provenance(), []
    index_by_name = {record.name: index for index, record in enumerate(dataset.load_manifest().image_records)}
    for issue in issues:
        record, suggestion = records[issue.image_index], issue.suggestion
        instances = record.instances
        has_label = issue.label_index is not None
        suggested_box = suggestion.box if suggestion else None
        rows.append(
            {
                "image": provenance.paths[index_by_name[record.name]],
                "kind": issue.kind,
                "box": instances.xyxy[issue.label_index].round(3).tolist() if has_label else suggested_box,
                "score": round(issue.score, 6),
                "label": classes[instances.class_id[issue.label_index]] if has_label else None,
                "suggested_class": classes[suggestion.class_id] if suggestion else None,
                "suggested_box": suggested_box,
                "confidence": suggestion.confidence if suggestion else None,
                "source": provenance.sources[provenance.source_numbers[index_by_name[record.name]]],
                "split": record.split,
                "gathered_as": names.get(issue.image_index),
                "applied": issue.image_index in names and issue.should_apply,
            }
        )
    return rows


def write_corrections(
    issues: list[LabelIssue],
    image_indices: list[int],
    records: list[ImageRecord],
    dataset: Dataset,
    single_cls: bool,
    label_format: str | None,
    directory: ManagedDirectory,
) -> dict[int, str]:
    """Export the images at `image_indices` with the likely corrections applied. Return their file names by index.

    With `single_cls`, existing labels keep their original classes, and added boxes get a separate class.
    """
    manifest, issues_by_image = dataset.load_manifest(), defaultdict(list)
    by_name, classes = {record.name: record for record in manifest.image_records}, manifest.classes
    new_class = len(classes) if single_cls and len(classes) > 1 else None
    for issue in issues:
        if issue.should_apply:
            issues_by_image[issue.image_index].append(issue)
    directory.initialize_checksums(dict)
    directory.remove_stale_files(names := _list_visible_files(directory), dict.fromkeys(names, ""), _CONFLICT_HINT)

    files, images, selected_records = (
        BufferedFiles(directory),
        {},
        [by_name[records[image_index].name] for image_index in image_indices],
    )
    stems = make_unique_stems([get_stem(record.name) for record in selected_records])
    for image_index, record, stem in zip(image_indices, selected_records, stems, strict=True):
        if (data := dataset.try_read_image(record)) is None:
            log.warning(f"{record.name} is missing from the image store, so it is not exported for labelling.")
            continue
        instances = _apply_suggestions(record.instances, issues_by_image[image_index], new_class)
        images[image_index] = LabelledImage(stem + get_suffix(record.name), record.width, record.height, instances)
        files.add_file(images[image_index].name, data)
    if any((image.instances.class_id == new_class).any() for image in images.values()):
        classes = [*classes, "new box"]
    for name, data in encode_label_files(label_format or _get_source_format(dataset), list(images.values()), classes):
        files.add_file(name, data)
    files.flush()
    return {image_index: image.name for image_index, image in images.items()}


def validate_no_user_edits(directory: ManagedDirectory) -> None:
    if edited := directory.find_unmanaged_files(_list_visible_files(directory)):
        raise make_conflict_error(directory.root, edited, _CONFLICT_HINT)


def _list_visible_files(directory: ManagedDirectory) -> list[str]:
    return directory.list_files(name for name in directory.root.list_names() if not name.startswith("."))


def _get_source_format(dataset: Dataset) -> str:
    """Return the label format of the first source if it has a writer, otherwise "coco"."""
    return (
        source_format
        if (source_format := dataset.read_audit()["source_format"].partition(",")[0]) in WRITERS
        else "coco"
    )


def _apply_suggestions(instances: Instances, issues: list[LabelIssue], new_class: int | None) -> Instances:
    """Return a corrected copy. Added boxes come last, and have the class id `new_class` if it is set."""
    corrected = instances[np.arange(len(instances))]
    is_kept = np.ones(len(instances), bool)
    added = []
    for _, kind, _, label_index, suggestion in issues:
        if not suggestion:
            is_kept[label_index] = False
        elif kind == "missing":
            class_id = new_class or suggestion.class_id
            added.append(Instances(np.array([suggestion.box]), np.array([class_id]), np.array([IgnoreFlag.NONE])))
        elif kind == "wrong_class":
            corrected.class_id[label_index] = suggestion.class_id
        else:
            corrected.xyxy[label_index] = suggestion.box
    return Instances.concatenate([corrected[is_kept], *added])

"""A dataset's predefined split: from its data.yaml, else its split lists, else its file and directory names."""

from collections import Counter

from yolobatch.data.discovery.source import Source
from yolobatch.data.formats.data_yaml import DataYaml
from yolobatch.data.formats.pairing import get_directory, infer_directory_split
from yolobatch.data.formats.split_lists import SPLIT_LIST_IGNORED, SplitAssignment, read_split_lists
from yolobatch.data.records import UNLISTED, Finding, SourceIndex, SourceItem
from yolobatch.errors import UserError


def assign_predefined_split(source: Source, source_indexes: list[SourceIndex], data_yaml: DataYaml | None) -> None:
    items, findings = (
        [item for source_index in source_indexes for item in source_index.items],
        source_indexes[0].findings,
    )
    is_yolo = any(source_index.format == "yolo" for source_index in source_indexes)
    assignment = _read_yaml_splits(data_yaml, items, is_yolo, findings) if data_yaml else SplitAssignment()
    yaml_splits, list_assignment = assignment.to_dict(), read_split_lists(source, items)
    if data_yaml and yaml_splits:
        declared_splits = _merge_list_splits(yaml_splits, list_assignment.to_dict(), data_yaml, findings)
    else:
        assignment, declared_splits = list_assignment, list_assignment.to_dict()
        findings += list_assignment.findings
    for source_index in source_indexes:
        inferred_splits = _infer_splits(source_index.items)
        has_format_split = any(item.split for item in source_index.items) and not any(
            i.image in declared_splits for i in source_index.items
        )
        if declared_splits and not has_format_split:
            _apply_splits(
                declared_splits,
                tuple(assignment.scopes),
                source_index.items,
                inferred_splits,
                findings,
                is_complete=bool(yaml_splits),
            )
        else:
            for item, split in zip(source_index.items, inferred_splits, strict=True):
                item.split = split


def _read_yaml_splits(
    data_yaml: DataYaml, items: list[SourceItem], is_needed: bool, findings: list[Finding]
) -> SplitAssignment:
    try:
        assignment = data_yaml.build_split_assignment(items)
    except UserError as error:
        if is_needed:
            raise
        findings.append(Finding(data_yaml.file, SPLIT_LIST_IGNORED, str(error)))
        return SplitAssignment()
    findings += assignment.findings
    return assignment


def _merge_list_splits(
    yaml_splits: dict[str, str], list_splits: dict[str, str], data_yaml: DataYaml, findings: list[Finding]
) -> dict[str, str]:
    """Return `yaml_splits`, overridden by `list_splits` only if data.yaml assigns all its images to train."""
    if set(yaml_splits.values()) == {"train"}:
        return yaml_splits | {image: split for image, split in list_splits.items() if image in yaml_splits}
    if count := sum(yaml_splits.get(image) != split for image, split in list_splits.items()):
        findings.append(
            Finding(data_yaml.file, SPLIT_LIST_IGNORED, f"followed it, though lists put {count} images elsewhere")
        )
    return yaml_splits


def _infer_splits(items: list[SourceItem]) -> list[str | None]:
    """Return each item's split from its format, such as a COCO file's name, or else from its directory names."""
    if not any(item.split for item in items):
        return list(map(infer_directory_split, [(item.image or item.file).rpartition("/")[0] for item in items]))
    return [
        item.split or (infer_directory_split(get_directory(item.file)) or "train" if item.is_unlabelled else None)
        for item in items
    ]


def _apply_splits(
    declared_splits: dict[str, str],
    scopes: tuple[str, ...],
    items: list[SourceItem],
    inferred_splits: list[str | None],
    findings: list[Finding],
    is_complete: bool,
) -> None:
    """Set each item's split from `declared_splits`.

    A split that the lists omit entirely comes from `inferred_splits`, unless `is_complete`, as a data.yaml is.
    """
    declared_names, override_counts = set(declared_splits.values()), Counter[str]()
    used_directories = {get_directory(item.file) for item in items if item.image in declared_splits}
    for item, inferred in zip(items, inferred_splits, strict=True):
        if item.image in declared_splits:
            if item.split and item.split != declared_splits[item.image]:
                override_counts[item.file] += 1
            item.split = declared_splits[item.image]
        elif not (item.image or item.file).startswith(scopes) or (
            inferred and inferred not in declared_names and not is_complete
        ):
            item.split = inferred
        else:
            is_outside = item.image or get_directory(item.file) not in used_directories
            item.split = UNLISTED if "train" in declared_names and is_outside else None
    for file, count in override_counts.items():
        findings.append(
            Finding(file, SPLIT_LIST_IGNORED, f"put {count} of its images where data.yaml or the lists say")
        )

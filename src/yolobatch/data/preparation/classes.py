"""Assigning class ids that stay stable between dataset versions."""

from collections import Counter, defaultdict
from typing import NamedTuple

from yolobatch.config.options import SplitOptions
from yolobatch.data.formats.pairing import fold_case
from yolobatch.data.formats.yolo import MAX_CLASS_ID
from yolobatch.data.preparation.box_validation import normalize_class_name
from yolobatch.data.records import Finding, SourceIndex
from yolobatch.data.store.catalog import Catalog
from yolobatch.errors import UserError, format_suggestion

_RESERVED_NAMES = ("__ignore__", "_background_", "__background__")


class ClassMapping(NamedTuple):
    names: list[str]  # in id order
    fresh: list[str]  # the names as they would be in a new OUT, with no previous ids to preserve
    ids: dict[str, int]  # class id by annotation name, for the classes that are kept
    findings: list[Finding]


def freeze_classes(
    class_counts: Counter[str],
    source_indexes: list[SourceIndex],
    options: SplitOptions,
    previous_catalog: Catalog,
    is_holdout: bool,
) -> ClassMapping:
    class_lists = [_list_declared_classes(source_index, class_counts) for source_index in source_indexes]
    declared_names = [name for names in class_lists for name in names]
    findings = []

    renames = {fold_case(old): new for old, new in options.rename.items()}
    renamed = {
        name: options.rename.get(name) or renames.get(fold_case(name), name)
        for name in [*declared_names, *sorted(class_counts)]
    }
    for old in options.rename:
        if fold_case(old) not in map(fold_case, renamed) and not is_holdout:
            raise UserError(
                f"--rename names {old}, which is not a class of this dataset.{format_suggestion(old, renamed)}"
            )

    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for name, new in renamed.items():
        spellings[fold_case(new)][new] += class_counts[name]
    if options.classes:
        classes = fresh_classes = list(options.classes)
    else:
        # Case variants merge into the most frequent spelling, unless one class list has several, as for letters.
        canonical_names = {
            key: min(variants, key=lambda name: (-variants[name], name)) for key, variants in spellings.items()
        }
        distinct = {name for names in class_lists for name in _find_case_variants({renamed[name] for name in names})}
        listed = [
            new if (new := renamed[name]) in distinct else canonical_names[fold_case(new)]
            for name in declared_names
            if name
        ]
        has_distinct = set(map(fold_case, distinct))
        other_names = sorted(name for key, name in canonical_names.items() if key not in has_distinct)
        is_yolo = any(source_index.format == "yolo" for source_index in source_indexes)
        fresh_classes = [
            name for name in dict.fromkeys([*listed, *other_names]) if name and (is_yolo or name not in _RESERVED_NAMES)
        ]
        reordered = (
            len(source_indexes) == 1
            and fresh_classes != previous_catalog.fresh_classes
            and set(fresh_classes) == set(previous_catalog.fresh_classes)
        )
        classes = (
            fresh_classes
            if reordered
            else _preserve_previous_ids(fresh_classes, previous_catalog.classes, renames, is_holdout)
        )

    ids_by_name = {name: class_id for class_id, name in enumerate(classes)}
    ids_by_folded_name = {fold_case(name): class_id for name, class_id in reversed(ids_by_name.items())}
    ids = {}
    for name in sorted(class_counts):
        new = renamed[name]
        if (class_id := ids_by_name.get(new, ids_by_folded_name.get(fold_case(new)))) is not None:
            ids[name] = class_id
            if classes[class_id] != new:
                findings.append(Finding("", "class spelled in two ways", f"merged {new} into {classes[class_id]}"))
    used_ids = set(ids.values())
    for class_id, name in enumerate(classes):
        if class_id not in used_ids:
            suggestion = format_suggestion(name, [other for other in class_counts if other not in ids])
            findings.append(Finding("", "class has no boxes", f"kept {name} in the list.{suggestion}"))
    return ClassMapping(classes, fresh_classes, ids, findings)


def _list_declared_classes(source_index: SourceIndex, class_counts: Counter[str]) -> list[str]:
    if source_index.format == "yolo" and source_index.classes is None:  # ids without names keep their values
        ids = [int(name) for name in class_counts if name.isdecimal() and len(name) <= len(str(MAX_CLASS_ID))]
        return [str(class_id) for class_id in range(max(ids, default=-1) + 1)]
    return [normalize_class_name(name) for name in source_index.classes or []]


def _find_case_variants(names: set[str]) -> list[str]:
    variant_counts = Counter(map(fold_case, names))
    return [name for name in names if variant_counts[fold_case(name)] > 1]


def _preserve_previous_ids(
    fresh_classes: list[str], previous_classes: list[str], renames: dict[str, str], is_holdout: bool
) -> list[str]:
    """Return `fresh_classes` in the order of `previous_classes`, with new classes appended.

    A removed class keeps its id if dropping it would shift the id of a later class.
    """
    exact, folded = set(fresh_classes), {fold_case(name): name for name in reversed(fresh_classes)}
    ordered_names: dict[str, None] = {}
    retained_count = 0
    for name in previous_classes:
        new = name if name in exact else renames.get(fold_case(name), name)
        if match := new if new in exact else folded.get(fold_case(new)):
            ordered_names[match] = None
            retained_count = len(ordered_names)
        elif not is_holdout:
            ordered_names[name] = None
    return list(dict.fromkeys([*list(ordered_names)[:retained_count], *fresh_classes]))

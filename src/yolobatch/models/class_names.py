"""Matching class names between two class lists."""


def match_classes(names: list[str], among: list[str]) -> dict[int, int]:
    """Map the index of each of `names` to its class id in `among`, omitting names without a match.

    An exact match takes precedence over a case-insensitive one.
    """
    ids_by_casefolded_name = {name.casefold(): class_id for class_id, name in enumerate(among)}
    ids_by_name = {name: class_id for class_id, name in enumerate(among)}
    matches = (ids_by_name.get(name, ids_by_casefolded_name.get(name.casefold())) for name in names)
    return {class_id: match for class_id, match in enumerate(matches) if match is not None}

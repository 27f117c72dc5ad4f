"""Serialization and comparison of options."""

from collections.abc import Iterable, Mapping
from typing import Any

from yolobatch.config.arguments import format_flag, format_option_value, redact_options, to_json_values
from yolobatch.config.options import get_option_default

SerializedOptions = dict[str, Any]


def serialize_options(values: Mapping[str, Any], names: Iterable[str]) -> SerializedOptions:
    """Return the options `names` as JSON values, with secrets redacted.

    The key `staged` maps each of these options that names a file to the file's staged copy in OUT.
    """
    stored = redact_options(to_json_values({name: values[name] for name in names}))
    return stored | {"staged": {name: copy for name, copy in values.get("staged", {}).items() if name in stored}}


def diff_options(stored: SerializedOptions, current: SerializedOptions, names: Iterable[str]) -> list[str]:
    """Return a description of each option in `names` that differs between `stored` and `current`.

    Files are compared by content, not by path.
    """
    differences = []
    for name in names:
        # An option that is missing from `stored` did not exist yet, so it had its default value.
        old_value, new_value = stored.get(name, get_option_default(name)), current[name]
        if stored["staged"].get(name, old_value) != current["staged"].get(name, new_value):
            change = (
                f"was {format_option_value(old_value)} and is now {format_option_value(new_value)}"
                if old_value != new_value
                else f"{new_value} has changed"
            )
            differences.append(f"{format_flag(name)} {change}")
    return differences

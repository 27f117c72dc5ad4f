"""Parsing and validation of user-written YAML."""

from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from yolobatch.config.text import decode_config_file
from yolobatch.errors import UserError, format_suggestion

MAX_YAML_BYTES = 4 << 20
MAX_YAML_VALUES = 100_000  # a mapping of 10,000 class names has 20,000 values
MAX_YAML_DEPTH = 32


class _TextLoader(yaml.BaseLoader):
    """Loads every scalar as a string, so that a class named `no` or `007` does not become a boolean or a number."""

    def __init__(self, text: str, where: str) -> None:
        super().__init__(text)
        self._where, self._values, self._depth = where, 0, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Enforce the limits during parsing: a few megabytes of short values would take minutes to parse."""
        self._values += 1
        self._depth += 1
        _check_limits(self._where, self._values, self._depth)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_scalar(self, node: Any) -> Any:
        if node.style is None and node.value in ("", "~"):
            return None
        if "\0" in node.value:
            raise yaml.MarkedYAMLError(problem="a value holds the character \\0", problem_mark=node.start_mark)
        # JSON escapes an emoji as a surrogate pair, which PyYAML does not join. A lone surrogate cannot be encoded.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen_keys = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a word or a number", problem_mark=key.start_mark)
            if key.value in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


def _check_limits(where: str, value_count: int, depth: int, character_count: int = 0) -> None:
    if value_count > MAX_YAML_VALUES:
        raise UserError(f"{where} expands past the limit of {MAX_YAML_VALUES:,} values.")
    if depth > MAX_YAML_DEPTH:
        raise UserError(f"{where} is nested past the limit of {MAX_YAML_DEPTH} levels.")
    if character_count > MAX_YAML_BYTES:
        raise UserError(f"{where} expands past the limit of {MAX_YAML_BYTES >> 20} MB of text.")


def check_expanded_size(document: Any, where: str) -> None:
    """Raise UserError if `document` exceeds the size limits once its shared references are expanded.

    YAML and pickles can reference one list many times, so a small file can expand to billions of values.
    """
    pending, value_count, character_count = [(document, 1)], 0, 0
    while pending:
        value, depth = pending.pop()
        value_count += 1
        if isinstance(value, dict):
            pending += [(child, depth + 1) for pair in value.items() for child in pair]
        elif isinstance(value, list | tuple):
            pending += [(child, depth + 1) for child in value]
        elif isinstance(value, str | bytes):
            character_count += len(value)
        _check_limits(where, value_count + len(pending), depth, character_count)


def parse_yaml(data: bytes, where: str) -> dict[str, Any]:
    """Parse a YAML mapping, with scalars as strings. Keys whose value is empty or `null` are omitted."""
    text = decode_config_file(data, where)
    try:
        document = _TextLoader(text, where).get_single_data() or {}
    except UserError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " The file has no-break spaces; retype them as plain ones." if "\xa0" in text else ""
        raise UserError(f"{where}{line} is not valid YAML: {error.problem!s:.300}.{hint}") from error
    except (ValueError, OverflowError) as error:  # for example, an escape beyond the last Unicode code point
        raise UserError(f"{where} is not valid YAML: {error}.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{where} is not valid YAML: {str(error).splitlines()[0]}. Save it as UTF-8.") from error
    if not isinstance(document, dict):
        raise UserError(f"{where} must hold `key: value` lines.")
    check_expanded_size(document, where)
    return {key: value for key, value in document.items() if value not in (None, "null")}


def dump_yaml(document: Any) -> str:
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


def validate_model[Model: BaseModel](model: type[Model], values: dict[str, Any], where: str = "") -> Model:
    """Build `model` from `values`: the keys of the file `where` or, if that is empty, command-line options."""
    try:
        return model.model_validate(values)
    except ValidationError as failure:
        error = failure.errors()[0]
        path = [str(part)[:100] for part in error["loc"] if str(part) not in ("[key]", "")]
        key = f"{where}: {'.'.join(path)}" if where else "--" + "".join(path[:1]).replace("_", "-")
        if error["type"] == "extra_forbidden":
            raise UserError(
                f"{key} is not a known key.{format_suggestion(path[-1] if path else '', _list_schema_keys(model))}"
            ) from None
        if error["type"] == "missing":
            raise UserError(f"{key} is required.") from None
        reason = error["msg"].removeprefix("Value error, ")[:600]
        if not path:
            raise UserError(f"{where}: {reason}." if where else f"{reason}.") from None
        printable = isinstance(error["input"], str | int | float) and path[0] != "storage_options"
        display_value = f"{error['input']!r:.200}" if printable else "given"
        raise UserError(f"{key} cannot be {display_value}: {reason[0].lower()}{reason[1:]}.") from None


def _list_schema_keys(model: type[BaseModel]) -> list[str]:
    schema = model.model_json_schema()
    return [key for part in (schema, *schema.get("$defs", {}).values()) for key in part.get("properties", {})]

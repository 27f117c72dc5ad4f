"""The previous split of each image in an OUT. There is one history for each combination of split options."""

import msgspec
from msgspec import Struct, field

from yolobatch.config.options import SplitOptions
from yolobatch.data.preparation.results import read_versioned
from yolobatch.storage import Location, compute_digest
from yolobatch.workspace.layout import Workspace

HISTORY_FORMAT = 1


class SplitHistory(Struct):
    splits: dict[str, str] = field(default_factory=dict)  # by image digest, including removed images
    drawn_from_train: set[str] = field(default_factory=set)  # sampled into val or test from a predefined train split
    format: int = HISTORY_FORMAT


def read_history(workspace: Workspace, options: SplitOptions) -> SplitHistory:
    try:
        return read_versioned(_get_history_file(workspace, options), SplitHistory, HISTORY_FORMAT)
    except FileNotFoundError:
        return SplitHistory()


def write_history(workspace: Workspace, options: SplitOptions, history: SplitHistory) -> None:
    _get_history_file(workspace, options).write(msgspec.msgpack.encode(history))


def _get_history_file(workspace: Workspace, options: SplitOptions) -> Location:
    fractions = float(options.val_fraction), float(options.test_fraction)
    option_values = [*fractions, options.split_seed, options.resplit, options.group_by]
    return workspace.splits / f"{compute_digest(msgspec.json.encode(option_values))[:16]}.msgpack"

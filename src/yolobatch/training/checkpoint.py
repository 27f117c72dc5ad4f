"""The state of a training run, and its checkpoint files.

Saves alternate between two files, so corruption of the newer one loses only the steps since the older one.
"""

from dataclasses import asdict, dataclass, field
from typing import Any

from yolobatch.errors import UserError
from yolobatch.models.weights.files import Weights, parse_weights, read_weights_metadata
from yolobatch.runtime.console import log
from yolobatch.storage import compute_digest
from yolobatch.workspace.layout import Workspace, check_format_version

CHECKPOINT_FORMAT = 1
SCORING_VERSION = 2  # changes when the same weights would get another validation score
_DIGEST_BYTES = 32  # a file holds safetensors data, followed by the digest of that data


@dataclass
class TrainState:
    """Training progress. The field names are serialized in checkpoints."""

    step: int = 0  # the number of completed batches
    results: list[dict[str, Any]] = field(default_factory=list)  # one row per completed epoch
    best_fitness: float = -1.0
    best_epoch: int = 0
    saves: int = 0
    scoring_version: int = 1  # the version that computed `best_fitness`; absent from the first release's checkpoints
    # Running totals of the current epoch:
    loss_sums: list[float] = field(default_factory=lambda: [0.0] * 3)
    seconds: float = 0.0
    wait_seconds: float = 0.0
    staging_seconds: float = 0.0


@dataclass
class Checkpoint:
    weights: Weights  # holds the tensors of `Trainer.state_dict`
    scalars: dict[str, Any]  # the scalar state of `Trainer.state_dict`
    state: TrainState

    def to_bytes(self) -> bytes:
        return self.weights.to_bytes(checkpoint=CHECKPOINT_FORMAT, learner=self.scalars, progress=asdict(self.state))


def save_checkpoint(workspace: Workspace, checkpoint: Checkpoint) -> None:
    data = checkpoint.to_bytes()
    with workspace.checkpoints[checkpoint.state.saves % 2].open_writer() as file:
        file.writelines([data, compute_digest(data).encode()])


def load_checkpoint(workspace: Workspace) -> Checkpoint | None:
    """Return the latest checkpoint whose digest matches, or None if there is none to resume from."""
    files = [file for file in workspace.checkpoints if file.exists()]
    valid_checkpoints = []
    for file in files:
        data = file.read()
        data, expected_digest = data[:-_DIGEST_BYTES], data[-_DIGEST_BYTES:]
        if compute_digest(data).encode() != expected_digest:
            log.warning(f"{file} is damaged, so the work that only it held will be repeated.")
            continue
        metadata = read_weights_metadata(data)
        check_format_version(file, metadata["checkpoint"], CHECKPOINT_FORMAT)
        valid_checkpoints.append(
            Checkpoint(parse_weights(data, str(file)), metadata["learner"], TrainState(**metadata["progress"]))
        )
    # The first save writes index 1 and the second index 0. If only index 1 exists, little progress is lost.
    if not valid_checkpoints and workspace.checkpoints[0] in files:
        raise UserError(
            "Both checkpoints are damaged, so training cannot resume. To go on from the last epoch's weights, "
            f"pass --weights {workspace.last_weights} with a new --name."
        )
    return max(valid_checkpoints, key=lambda checkpoint: checkpoint.state.saves, default=None)

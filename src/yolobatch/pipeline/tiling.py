"""The tiling that a run trains with. The anchors step chooses it, since the anchors are fitted at its scale."""

import msgspec

from yolobatch.data.store.tiling import Tiling
from yolobatch.workspace.layout import Workspace, read_json


def read_run_tiling(workspace: Workspace) -> Tiling | None:
    """Return the run's tiling, or None if it is untiled or an older release fitted its anchors."""
    return msgspec.convert(read_json(workspace.run / "anchors.json").get("tiling"), Tiling | None)

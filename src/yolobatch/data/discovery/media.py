"""The unlabelled images and videos that `predict` reads."""

from yolobatch.config.options import PredictOptions
from yolobatch.data.discovery.links import validate_output_location, validate_source_links
from yolobatch.data.discovery.source import IMAGE_SUFFIXES, Listing, get_suffix, is_ignored_file, require_utf8
from yolobatch.errors import UserError
from yolobatch.storage import Location, Stat
from yolobatch.workspace.layout import Workspace

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".ts"})
_MEDIA_SUFFIXES = tuple(IMAGE_SUFFIXES | VIDEO_SUFFIXES)


def list_media(options: PredictOptions, workspace: Workspace) -> Listing:
    """Return the media files, keyed by path relative to `--source`, or by name if `--source` is a single file."""
    source = Location.from_url(options.source)
    if (kind := source.get_kind()) is None:
        raise UserError(f"--source {source} does not exist. Give an image, a video, or a directory of them.")
    if kind == "file":
        return {source.name: source.stat(use_ctime=True)}
    output_directories, relative_output = (
        [workspace.get_prediction_directory(options.source)],
        workspace.out.relative_to(source),
    )
    validate_output_location("--source", source, output_directories, workspace)
    files: dict[str, Stat] = {}
    for path, stat in source.walk(is_ignored_file, by_ctime=_MEDIA_SUFFIXES):
        if get_suffix(path) in _MEDIA_SUFFIXES and not (relative_output and path.startswith(f"{relative_output}/")):
            files[require_utf8(path, source)] = stat
    if not files:
        raise UserError(f"There are no images or videos under {source}.")
    validate_source_links("--source", source, files, output_directories)
    return dict(sorted(files.items()))

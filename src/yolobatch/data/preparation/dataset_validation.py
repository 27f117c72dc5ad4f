"""Dataset-level checks for corrupt or misinterpreted annotations."""

from collections import Counter

from yolobatch.data.discovery.format_detection import ANNOTATED_TWICE
from yolobatch.data.formats.text import NOT_UTF8
from yolobatch.data.formats.yolo import BAD_ROW, LANDMARKS, POLYGON
from yolobatch.data.preparation.box_validation import FAR_OUT_OF_BOUNDS, SWAPPED
from yolobatch.data.preparation.results import ConversionResult
from yolobatch.errors import UserError

_MAX_OUT_OF_BOUNDS_FRACTION = 0.4


def validate_dataset(result: ConversionResult, max_bad_fraction: float) -> None:
    """Raise UserError if `result` probably misrepresents the source dataset.

    That is, it has more invalid samples than `max_bad_fraction` allows, or systematic errors in its coordinates.
    """
    invalid = [finding for finding in result.left_out if finding.kind != ANNOTATED_TWICE]
    total = len(invalid) + len(result.samples)
    # These two kinds indicate a misinterpreted format, which the user can correct, rather than corrupt files.
    parse_errors = [finding for finding in invalid if finding.kind in (NOT_UTF8, BAD_ROW)]
    if invalid and (
        not result.samples or len(invalid) - 1 >= max_bad_fraction * total or (parse_errors and max_bad_fraction < 1)
    ):
        kind, count = Counter(finding.kind for finding in parse_errors or invalid).most_common(1)[0]
        example = next(finding for finding in invalid if finding.kind == kind)
        hint = " Fix the files, or leave them out with --max-bad-fraction 1." if result.samples else ""
        raise UserError(
            f"{len(invalid)} of {total} images are unusable, {count} because of: {kind}. "
            f"For example {example.file}: {example.action.removeprefix('left out: ')}.{hint}"
        )
    if result.boxes_swapped >= 5 and result.boxes_swapped > 0.25 * result.boxes_read:
        file = min(finding.file for finding in result.findings if finding.kind == SWAPPED)
        raise UserError(
            f"{result.boxes_swapped} of {result.boxes_read} boxes have their corners swapped, as in {file}. "
            "xmax and ymax probably hold the width and height; correct the tool that wrote them."
        )
    if (
        (count := result.tally.get(FAR_OUT_OF_BOUNDS, 0)) >= 5
        and count > _MAX_OUT_OF_BOUNDS_FRACTION * result.boxes_read
        and max_bad_fraction < 1
    ):
        file = min(
            finding.file for finding in result.findings if finding.kind in ("out of bounds", "outside the image")
        )
        raise UserError(
            f"{count} of {result.boxes_read} boxes lie far out of bounds, as in {file}. Their numbers probably mean "
            "something else than the format defines, such as a second corner in place of width and height, or are for "
            "images of another size. Correct the tool that wrote them; if they are right, give --max-bad-fraction 1."
        )
    _validate_polygon_rows(result)


def _validate_polygon_rows(result: ConversionResult) -> None:
    """Raise UserError if the YOLO rows that were parsed as polygons look like a box followed by keypoints.

    Polygon rows vary in length. Keypoint rows do not, and their points lie inside the box that starts the row.
    """
    row_counts = {
        tuple(indicator.split()): count
        for indicator, count in result.tally.items()
        if indicator.startswith((LANDMARKS, POLYGON))
    }
    for (kind, value_count), count in row_counts.items():
        same_length_count = count + row_counts.get((POLYGON, value_count), 0)
        if kind == LANDMARKS and 2 * count > same_length_count >= 0.95 * sum(row_counts.values()):
            file = min(finding.file for finding in result.findings if finding.kind == "not a plain box")
            raise UserError(
                f"{count} rows of {int(value_count) + 1} columns, as in {file}, look like a box followed by "
                "landmarks, not like a polygon. Say which in data.yaml: "
                f"`kpt_shape: [{(int(value_count) - 4) // 2}, 2]` reads the box, and `task: segment` the polygon."
            )

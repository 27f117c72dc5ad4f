"""counts.csv: the number of objects per class in each image and frame."""

import csv
import io
import re
from collections.abc import Iterable

import numpy as np

# Spreadsheets evaluate _FORMULA matches, and convert _NUMBER_LIKE text, such as 007 or 1-2, to a number or a date.
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER_LIKE, _PLAIN_NUMBER = re.compile(r"\.?\d[\d.,:/eE%+\- ]*"), re.compile(r"0|[1-9]\d{0,10}")


def encode_counts_csv(
    classes: list[str], column_class_ids: list[int], rows: Iterable[tuple[str, int | None, np.ndarray]]
) -> bytes:
    """Return the CSV, with a column for each of `column_class_ids`.

    Each of `rows` is (file name, frame index or None, detected class ids).
    """
    writer = csv.writer(text := io.StringIO())
    writer.writerow(
        ["file_name", "frame_number", *(_escape_csv_cell(classes[class_id]) for class_id in column_class_ids)]
    )
    for name, frame, class_ids in rows:
        counts = np.bincount(class_ids.astype(int), minlength=len(classes))
        writer.writerow([_escape_csv_cell(name), frame, *counts[column_class_ids].tolist()])
    content = text.getvalue()
    return content.encode("utf-8" if content.isascii() else "utf-8-sig")  # Excel needs a BOM to detect UTF-8


def _escape_csv_cell(name: str) -> str:
    needs_escape = _FORMULA.match(name) or (_NUMBER_LIKE.fullmatch(name) and not _PLAIN_NUMBER.fullmatch(name))
    return f"'{name}" if needs_escape else name

"""CSV with one box per row. Columns are identified by their headings."""

import csv
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from yolobatch.config.text import decode_text
from yolobatch.data.discovery.source import IMAGE_SUFFIXES, TABLE_SUFFIXES, Source, get_suffix
from yolobatch.data.formats.pairing import (
    ImageFinder,
    fold_case,
    get_directory,
    get_stem,
    infer_directory_split,
    infer_split_from_name,
    make_source_item,
    normalize_whitespace,
)
from yolobatch.data.formats.text import UNREADABLE, decode_annotation, parse_image_size
from yolobatch.data.records import Annotation, Finding, SourceIndex, SourceItem, Xyxy
from yolobatch.errors import InvalidSampleError, UserError, describe_placeholder
from yolobatch.structures.instances import IgnoreFlag

SUFFIXES = tuple(sorted(TABLE_SUFFIXES))
USUAL_COLUMNS = "filename, class, xmin, ymin, xmax, ymax"

# The accepted headings of each column, most likely first, without case, spaces or punctuation.
_HEADINGS = {
    "filename": "filename imagename imagefilename imgname file imagefile imagepath filepath imgpath path image img "
    "imageid frame",
    "class": "class classname label labelname category categoryname classlabel classes labels objectname object name "
    "tag classid categoryid labelid",
    "xmin": "xmin x1 minx left x0 xtl bboxx bboxleft bbleft",
    "ymin": "ymin y1 miny top y0 ytl bboxy bboxtop bbtop",
    "xmax": "xmax x2 maxx right xbr",
    "ymax": "ymax y2 maxy bottom ybr",
    "xcenter": "xcenter xcentre centerx centrex cx xc",
    "ycenter": "ycenter ycentre centery centrey cy yc",
    "boxwidth": "bboxwidth boxwidth bboxw bbwidth",
    "boxheight": "bboxheight boxheight bboxh bbheight",
    "imagewidth": "imagewidth imgwidth imgw",
    "imageheight": "imageheight imgheight imgh",
    "width": "width w",
    "height": "height h",
    "split": "split subset set",
    "difficult": "difficult",
    "crowd": "iscrowd isgroupof",
    "angle": "angle rotation theta",
    "score": "score confidence conf",
    "x": "x",
    "y": "y",
    "polygon": "x3",
}
_KNOWN_HEADINGS = {heading for headings in _HEADINGS.values() for heading in headings.split()}
_COORDINATE_COLUMNS = {"xmin", "ymin", "xmax", "ymax", "xcenter", "ycenter", "x", "y"}
_HEADER_LINES, _HEAD_BYTES = 50, 1 << 16
_MISSING_VALUES = frozenset({"", "na", "n/a", "nan", "null", "none", "-", "#n/a"})
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|average|mean", re.IGNORECASE)
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # 1,234 or 1.234: thousands separator or decimal mark


class _CsvHeader(NamedTuple):
    line: int  # zero-based line index of the header
    delimiter: str
    headings: list[str]
    columns: dict[str, int]


def find(source: Source, files: list[str], images: list[str]) -> SourceIndex:
    """Parse the box tables among `files` and match their rows to `images`. Boxes are xyxy, in pixels or normalized."""
    source_index, finder, prediction_findings = SourceIndex("csv", []), None, []
    for file in files:
        try:
            if not (header := _detect_header(data := source.read_file(file))):
                continue
            table = _Table(decode_annotation(data, source.encoding), header)
            if len(files) > 1 and table.has_predictions():
                prediction_findings.append(
                    Finding(file, "table of predictions", "not read; --annotations would read it")
                )
                continue
            source_index.items += table.parse_items(file, finder := finder or ImageFinder(images))
            source_index.is_predicted |= table.has_predictions()
        except (InvalidSampleError, csv.Error) as error:
            raise UserError(f"{source.root / file}: {error}.") from None
    source_index.findings += prediction_findings
    return source_index


def _normalize_heading(cell: str) -> str:
    return re.sub(r"\(.*\)|\[.*\]|[^a-z0-9]", "", cell.lower())


def _detect_header(data: bytes) -> _CsvHeader | None:
    """Return the first line with coordinate headings as the header, or None for other tables, such as logs."""
    if data.strip() and (reason := describe_placeholder(data)):
        raise InvalidSampleError(UNREADABLE, reason)
    head = decode_text(data[:_HEAD_BYTES], strict=False)  # all known headings are ASCII
    for line_index, line in enumerate(itertools.islice(io.StringIO(head, newline=""), _HEADER_LINES)):
        for delimiter in ",;\t|":
            headings = list(
                map(_normalize_heading, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            )
            matching_headings = {
                name: [alias for alias in aliases.split() if alias in headings] for name, aliases in _HEADINGS.items()
            }
            columns = {name: headings.index(matches[0]) for name, matches in matching_headings.items() if matches}
            if len(columns.keys() & _COORDINATE_COLUMNS) >= 2 and len(columns) >= 4:
                return _CsvHeader(line_index, delimiter, headings, _resolve_columns(columns, headings))
    return None


def _resolve_columns(columns: dict[str, int], headings: list[str]) -> dict[str, int]:
    if duplicate_headings := [
        headings[column_index] for column_index in columns.values() if headings.count(headings[column_index]) > 1
    ]:
        raise InvalidSampleError(UNREADABLE, f"two columns are named {duplicate_headings[0]}; remove one")
    if "polygon" in columns:
        raise InvalidSampleError(
            UNREADABLE, f"its columns hold polygons, which are not read from CSV. Give {USUAL_COLUMNS}"
        )
    if {"x0", "y0", "x1", "y1"} <= set(headings):
        columns |= dict(
            zip(("xmin", "ymin", "xmax", "ymax"), map(headings.index, ("x0", "y0", "x1", "y1")), strict=True)
        )
    is_xyxy = "xmax" in columns or "ymax" in columns
    for dimension in ("width", "height"):  # the image's size, unless the box needs these columns
        if dimension in columns:
            columns.setdefault(
                f"image{dimension}" if is_xyxy or f"box{dimension}" in columns else f"box{dimension}",
                columns[dimension],
            )
    if not columns.keys() & {"xmin", "xcenter"} and "x" in columns:
        raise InvalidSampleError(
            UNREADABLE, "x and y may be a corner or the centre. Name them xmin, ymin or xcenter, ycenter"
        )
    start = ["xcenter", "ycenter"] if "xcenter" in columns and "xmin" not in columns else ["xmin", "ymin"]
    box = ["xmin", "ymin", "xmax", "ymax"] if is_xyxy else [*start, "boxwidth", "boxheight"]
    may_name_class = any(heading and heading not in _KNOWN_HEADINGS for heading in headings)
    if missing := [name for name in ["filename", *box, *(["class"] if may_name_class else [])] if name not in columns]:
        raise InvalidSampleError(UNREADABLE, f"no column is named {missing[0]}. The usual ones are {USUAL_COLUMNS}")
    unused = _COORDINATE_COLUMNS | {"boxwidth", "boxheight"}
    return {name: column_index for name, column_index in columns.items() if name in box or name not in unused}


class _Table:
    def __init__(self, text: str, header: _CsvHeader) -> None:
        self._text, self._header, self._columns = text, header, header.columns
        order = ("xmin", "xcenter", "ymin", "ycenter", "xmax", "boxwidth", "ymax", "boxheight")
        self._box = [header.columns[name] for name in order if name in header.columns]
        self._decimal_mark: str | None = None

    def has_predictions(self) -> bool:
        scores = (self._get_cell(row, "score") for _, row in itertools.islice(self._iter_rows(), 100))
        return "score" in self._columns and any(re.match(r"0?[.,]\d", score) for score in scores)

    def parse_items(self, file: str, finder: ImageFinder) -> list[SourceItem]:
        directory, max_coordinate = get_directory(file), 0.0
        items: dict[tuple[str | None, ...], SourceItem] = {}
        by_spelling: dict[tuple[str, str | None], SourceItem] = {}
        file_split = infer_split_from_name(get_stem(file)) or infer_directory_split(directory)
        for line, row in self._iter_rows():
            name, label = self._get_cell(row, "filename"), self._get_cell(row, "class")
            has_box = any(row[column_index].lower() not in _MISSING_VALUES for column_index in self._box)
            if not name and has_box:
                raise InvalidSampleError(UNREADABLE, f"line {line} has a box but no file name; fill it in on every row")
            split = (
                infer_split_from_name(self._get_cell(row, "split")) or file_split
                if "split" in self._columns
                else file_split
            )
            if not (item := by_spelling.get((name, split))):
                normalized_name, matches = (
                    normalize_whitespace(name),
                    finder.find_images(name, directory, split) if name else [],
                )
                if not matches and (not has_box or _TOTAL.fullmatch(normalized_name)):
                    continue  # a note or a total below the table
                # Manually entered rows may spell one file name in several ways.
                key = fold_case(
                    normalized_name.rpartition(".")[0]
                    if get_suffix(normalized_name) in IMAGE_SUFFIXES
                    else normalized_name
                )
                new_item = make_source_item(file, name, matches, Annotation(image_name=name), split)
                item = by_spelling[name, split] = items.setdefault((key, split, *matches), new_item)
            if has_box or label.lower() not in _MISSING_VALUES:  # otherwise the row denotes a background image
                max_coordinate = max(max_coordinate, *self._add_box(item, row, line))
        for item in items.values():
            assert item.annotation
            item.annotation.normalized = 0 < max_coordinate < 1.5
            if item.annotation.normalized:
                item.annotation.size = None
        return list(items.values())

    def _add_box(self, item: SourceItem, row: list[str], line: int) -> Xyxy:
        annotation, columns = item.annotation, self._columns
        assert annotation
        x0, y0, x1, y1 = (self._parse_number(row[column_index], line) for column_index in self._box)
        if "xcenter" in columns:
            x0, y0 = x0 - x1 / 2, y0 - y1 / 2
        if "boxwidth" in columns:
            x1, y1 = x0 + x1, y0 + y1
        if "angle" in columns and abs(self._parse_number(self._get_cell(row, "angle"), line)) > 0:
            raise InvalidSampleError(
                UNREADABLE, f"line {line} has a rotated box, which is not read from CSV; export axis-aligned boxes"
            )
        size = parse_image_size(
            *(self._parse_number(self._get_cell(row, name), line) for name in ("imagewidth", "imageheight"))
        )
        is_box_size = size and abs(size[0] - (x1 - x0)) <= 1 and abs(size[1] - (y1 - y0)) <= 1 and max(x0, y0) > 1
        if size and not is_box_size:
            if annotation.size not in (None, size):
                item.error = "size differs from the image", f"line {line} gives it another size than the lines above"
            annotation.size = size
        ignore_flag = IgnoreFlag.DIFFICULT if self._is_set(row, "difficult") else IgnoreFlag.NONE
        ignore_flag = IgnoreFlag.CROWD if self._is_set(row, "crowd") else ignore_flag
        annotation.instances.add(
            self._get_cell(row, "class") if "class" in columns else "object", (x0, y0, x1, y1), ignore_flag
        )
        return x0, y0, x1, y1

    def _iter_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield (line number, cells) for each data row, padded to the header's column count."""
        header_line, delimiter, headings, _ = self._header
        lines = itertools.islice(io.StringIO(self._text, newline=""), header_line + 1, None)
        reader, column_count = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t"), len(headings)
        for cells in reader:
            line, row = header_line + 1 + reader.line_num, [cell.strip() for cell in cells]
            if not any(row) or (row[0].startswith("#") and not any(row[column_count - 1 :])):
                continue
            row += [""] * (column_count - len(row))
            if any(row[column_count:]):
                raise InvalidSampleError(
                    UNREADABLE, f"line {line} has more cells than the header; quote any with a {delimiter!r}"
                )
            if (
                "\n" in row[self._columns["filename"]]
                or sum(cell.count(delimiter) for cell in row if "\n" in cell) >= column_count
            ):
                raise InvalidSampleError(
                    UNREADABLE, f"a cell that ends in line {line} spans lines, as when a quotation mark is not closed"
                )
            if not row[self._box[0]][-1:].isdigit() or _normalize_heading(row[self._box[0]]) in _KNOWN_HEADINGS:
                if (
                    list(map(_normalize_heading, row[:column_count])) == headings
                ):  # repeated header of concatenated tables
                    continue
                if all(_normalize_heading(row[column_index]) in _KNOWN_HEADINGS for column_index in self._box):
                    raise InvalidSampleError(
                        UNREADABLE, f"line {line} is another header, with other columns; save it apart"
                    )
            yield line, row

    def _get_cell(self, row: list[str], name: str) -> str:
        return row[self._columns[name]] if name in self._columns else ""

    def _is_set(self, row: list[str], name: str) -> bool:
        return self._get_cell(row, name).lower() in ("1", "1.0", "1,0", "true", "yes")

    def _parse_number(self, cell: str, line: int) -> float:
        if cell.isdecimal():
            return float(cell)
        if cell.lower() in _MISSING_VALUES:
            return math.nan
        text = re.sub(r"[\s'\u2019]|px$", "", unicodedata.normalize("NFKC", cell)).replace("\u2212", "-")
        if ambiguous_match := _AMBIGUOUS_NUMBER.fullmatch(text):
            text = (
                text
                if ambiguous_match[1] == self._detect_decimal_mark(cell, line)
                else text.replace(ambiguous_match[1], "")
            )
        elif "," in text and "." in text:
            text = text.replace(min(",.", key=text.rfind), "")
        try:
            return float(text.replace(",", "."))
        except ValueError:
            raise InvalidSampleError(UNREADABLE, f"line {line} has {cell[:40]!r} where a number belongs") from None

    def _detect_decimal_mark(self, cell: str, line: int) -> str:
        """Infer the decimal mark from the unambiguous coordinates. With a comma delimiter, the default is a point."""
        if not self._decimal_mark:
            cells = (row[column_index] for _, row in self._iter_rows() for column_index in self._box)
            mark_matches = (
                re.search(r"([.,])\d+$", other) for other in cells if not _AMBIGUOUS_NUMBER.fullmatch(other)
            )
            default_mark = "." if self._header.delimiter == "," else None
            self._decimal_mark = next((match[1] for match in mark_matches if match), default_mark)
        if not self._decimal_mark:
            raise InvalidSampleError(
                UNREADABLE,
                f"{cell} in line {line} may have a decimal mark or a thousands separator. Save the numbers without "
                "separators, or with commas between the cells",
            )
        return self._decimal_mark

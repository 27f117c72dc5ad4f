"""Class list files, such as classes.txt, with one class name per line."""

from yolobatch.data.discovery.source import Source
from yolobatch.data.formats.text import decode_annotation
from yolobatch.errors import InvalidSampleError, UserError


class ClassListConflictError(UserError):
    def __init__(self, file: str, other_file: str, source: Source) -> None:
        super().__init__(f"{file} and {other_file} under {source.root} list different classes. Make them agree.")
        self.file = file


def is_class_list(file: str) -> bool:
    name = file.rpartition("/")[2].lower()
    return name in ("classes.txt", "labels.txt", "label_list.txt", "class_names.txt") or name.endswith(".names")


def read_text(source: Source, file: str) -> str:
    """Read and decode a file that the whole dataset depends on. A decoding error is fatal: it raises `UserError`."""
    try:
        return decode_annotation(source.read_file(file), source.encoding)
    except InvalidSampleError as error:
        raise UserError(f"{source.root / file}: {error}.") from None


def read_class_lists(source: Source) -> dict[str, list[str]]:
    return {
        file: [name for line in read_text(source, file).splitlines() if (name := line.strip())]
        for file in filter(is_class_list, source.list_by_suffix(".txt", ".names"))
    }


def find_class_list(source: Source) -> list[str] | None:
    """Return the longest class list, or None if there is none.

    Raise `ClassListConflictError` if another list is not a prefix of it.
    """
    class_lists = read_class_lists(source)
    if not any(class_lists.values()):
        return None
    longest = max(class_lists, key=lambda file: len(class_lists[file]))
    for file, names in class_lists.items():
        if names != class_lists[longest][: len(names)]:
            raise ClassListConflictError(file, longest, source)
    return class_lists[longest]

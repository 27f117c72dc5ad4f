"""Decoding of the text files that users supply."""

import json
from contextlib import suppress

from yolobatch.errors import UserError


def decode_text(data: bytes, encoding: str | None = None, strict: bool = True) -> str:
    """Decode UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Other data needs `encoding`, or raises UnicodeError.

    `encoding` applies only to such other data, because a dataset often mixes it with UTF-8. With `strict=False`,
    undecodable bytes are dropped: that text serves only to identify a file's format by its ASCII keywords.
    """
    codec = json.detect_encoding(data)
    if not strict:
        return data.decode(codec, "ignore")
    if not (codec.endswith(("-le", "-be")) and any(data)):  # these are inferred from zero bytes, without a BOM
        with suppress(UnicodeError):
            return data.decode(codec)
    if not encoding:
        raise UnicodeError("not UTF-8")
    return data.decode(encoding)


def decode_config_file(data: bytes, where: str) -> str:
    """Decode a file that `--encoding` does not apply to. `where` names the file in the UserError."""
    try:
        return decode_text(data)
    except UnicodeError:
        raise UserError(f"{where} is not UTF-8. Save it as UTF-8.") from None

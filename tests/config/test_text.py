import pytest

from yolobatch.config.text import decode_text
from yolobatch.config.yaml_file import parse_yaml
from yolobatch.errors import UserError
from yolobatch.models.anchors.files import parse_anchors

TEXT = "anchors: [10, 13]  # é\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_overrides_the_encoding_option(encoding):
    assert decode_text(f"\ufeff{TEXT}".encode(encoding), "cp1252") == TEXT


def test_utf8_overrides_the_encoding_option():
    assert decode_text(TEXT.encode(), "cp1252") == TEXT


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_other_encodings_must_be_specified(encoding):
    data = TEXT.encode(encoding)
    assert decode_text(data, encoding) == TEXT
    assert "anchors" in decode_text(data, strict=False)
    with pytest.raises(UnicodeError):
        decode_text(data)
    for parse in (parse_yaml, parse_anchors):
        with pytest.raises(UserError, match=r"a\.yaml is not UTF-8\. Save it as UTF-8"):
            parse(data, "a.yaml")

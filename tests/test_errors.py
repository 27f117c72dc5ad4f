import pytest

from yolobatch.errors import redact_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see s3://key:se@cret@bucket/a@b now", "see s3://***@bucket/a@b now"),
        ("url='https://token@host/d.zip?sig=abc' failed", "url='https://***@host/d.zip?***' failed"),
        ("abfs://container@account/why?.jpg", "abfs://container@account/why?.jpg"),
    ],
)
def test_secrets_in_urls_are_blanked_and_nothing_else(text, shown):
    assert redact_secrets(text) == shown

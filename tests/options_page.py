"""python -m tests.options_page writes docs/options.md and the Python API's keywords from the options themselves."""

from tests import api_keywords
from tests.harness import ROOT
from yolobatch.config.arguments import format_flag, format_option_value
from yolobatch.config.options import ALIASES, list_public_options
from yolobatch.pipeline.graph import STEPS

FILE = ROOT / "docs/options.md"
HEADER = """# Options

`yolobatch COMMAND --help` lists the options that a command takes, and it refuses the others. The YAML given by
`--config` may hold any of them, spelled with `-` or `_`, and serves all commands; the command line wins. A switch such
as `--rect` has an opposite, `--no-rect`. The last column is the first step that goes stale when the option changes.

<!-- Written by `python -m tests.options_page`. -->

| Option | Default | Meaning | Step |
|---|---|---|---|
"""


def render_page():
    rows = []
    for name, field in list_public_options().items():
        flags = ", ".join(
            f"`{format_flag(word)}`" for word in [name, *(a for a, target in ALIASES.items() if target == name)]
        )
        default = (
            ""
            if field.is_required() or field.default in (None, "", [], {})
            else f"`{format_option_value(field.default)}`"
        )
        step = next((step.name for step in STEPS.values() if name in step.option_names), "")
        rows.append(f"| {flags} | {default.lower()} | {field.description} | {step} |\n")
    return HEADER + "".join(rows)


if __name__ == "__main__":
    FILE.write_text(render_page())
    api_keywords.FILE.write_text(api_keywords.generate_source())

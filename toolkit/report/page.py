"""Fills a page's template, and writes it."""

import time
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from conf.errors import InputError
from conf.files import write_atomically
from search.advice import gigabytes
from toolkit.terminal.text import amount, duration, spell_value

# HTML allows no control characters but white space, so Unicode's pictures of them stand in.
_CONTROL_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n\r"}


def _figure(value: Any) -> str:
    """A logged value, which need not be a number."""
    return amount(value) if isinstance(value, int | float) else spell_value(value)


def ends(text: str, length: int) -> str:
    """A long text without its middle: an answer's result is at its end."""
    if len(text) <= length:
        return text
    gap = f"\n[… {len(text) - length:,} characters left out …]\n"
    return text[: length // 2] + gap + text[-length // 2 :]


_FORMATS = {
    "duration": duration,
    "gigabytes": gigabytes,
    "amount": amount,
    "figure": _figure,
    "share": "{:.0%}".format,
    "signed": "{:+.0%}".format,
    "times": "{:.2f}×".format,
}


def write_page(template: str, page: dict[str, Any], folder: Path, output: Path | None) -> Path:
    """Writes `output`, or else the folder's report.html."""
    written = time.strftime("%Y-%m-%d %H:%M %Z")
    html = _templates().get_template(template).render(page, folder=folder, written=written)
    output = output or folder / "report.html"
    try:
        write_atomically(
            output, html.translate(_CONTROL_PICTURES).encode(errors="replace").decode()
        )
    except OSError as error:
        raise InputError(
            f"{output} cannot be written: {error.strerror}. Name another file with --output."
        ) from None
    return output


def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"spell": spell_value, "ends": ends}
    for name, write in _FORMATS.items():
        templates.filters[name] = lambda value, write=write: "–" if value is None else write(value)
    return templates

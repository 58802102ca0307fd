"""The charts' common look, and their way into a page."""

import base64
import io
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

MEASURED, PREDICTED, ALARM, MUTED = "#0072b2", "#e69f00", "#c2410c", "#8a94a3"
# For lines that are told apart by colour. Most are Okabe and Ito's, which the colour-blind can too.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#6b4c9a", "#3c4656")

# A metric by step.
Series = dict[int, float]

_MAX_POINTS = 500
_WIDTH_INCHES = 10.5
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "svg.fonttype": "none",
    # Users name what the charts show, and dollar signs would be read as maths.
    "text.parse_math": False,
    "text.usetex": False,
    "text.color": "#1f2733",
    "axes.edgecolor": "#b8c0cc",
    "axes.labelcolor": "#566070",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.axisbelow": True,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.08,
    "grid.color": "#e9ecf1",
    "legend.frameon": False,
    "xtick.color": "#566070",
    "ytick.color": "#566070",
}

Arguments = ParamSpec("Arguments")


def new_figure(height_inches: float) -> Figure:
    return Figure(figsize=(_WIDTH_INCHES, height_inches), layout="constrained")


def chart(draw: Callable[Arguments, Figure]) -> Callable[Arguments, str]:
    """Gives the figure as an image's `data:` address. A browser runs no script in an image."""

    @wraps(draw)
    def address(*arguments: Arguments.args, **options: Arguments.kwargs) -> str:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            # The browser draws the text, with its own fonts.
            warnings.filterwarnings("ignore", "Glyph")
            draw(*arguments, **options).savefig(svg := io.BytesIO(), format="svg")
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

    return address


def plain_log_scale(axes: Axes, which: str) -> None:
    axis = axes.xaxis if which == "x" else axes.yaxis
    axes.set(**{f"{which}scale": "log"})
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def thinned(curve: Series) -> np.ndarray:
    """Steps and values; a long run's are averaged over neighbouring steps."""
    parts = np.array_split(np.array(list(curve.items())), min(len(curve), _MAX_POINTS))
    return np.array([part.mean(axis=0) for part in parts]).T


def short(text: str, width: int = 44) -> str:
    """Text cut to one line, without the characters that an SVG file cannot hold."""
    text = "".join(each if each.isprintable() else " " for each in text)
    return text if len(text) <= width else f"{text[: width // 2]}…{text[1 - width // 2 :]}"

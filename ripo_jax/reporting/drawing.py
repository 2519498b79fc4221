"""Draws plots with matplotlib, with no window and no lasting change to its settings."""

import contextlib
import io
import re
import textwrap
import warnings
from collections.abc import Iterator

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ripo_jax.reporting.plots import Bars, Line, Plot

_COLOURS = (  # the first six are Okabe and Ito's, which colour-blind readers can tell apart
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255"),
    *("#999933", "#222222", "#44aa99", "#aa4499", "#8c564b", "#117733", "#ee6677", "#888888"),
)
_PHASE_COLOURS = ("#3d5a80", "#e0b14c", "#8fb8d8", "#a56b8c", "#6a9a78")
_STYLE = {
    "text.parse_math": False,  # a name with $ in it is not a formula
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a919a",
    "axes.axisbelow": True,
    "grid.color": "#e8eaed",
    "xtick.color": "#555c66",
    "ytick.color": "#555c66",
    "legend.frameon": False,
    "legend.fontsize": 8,
}
_MOST_MARKERS = 16


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def inline(plot: Plot | Bars) -> str:
    """An <svg> element for the page, which has one legend for all plots and gives each its title."""
    with _styled(plot):
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the browser sets the text
        stream = io.StringIO()
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        _figure(plot).savefig(stream, format="svg", metadata=metadata)
    text = stream.getvalue()
    return text[text.index("<svg") :]


def files(plot: Plot | Bars) -> dict[str, bytes]:
    """The plot with its own legend, as PDF and SVG, by file name."""
    written = {}
    with _styled(plot):
        figure = _figure(plot)
        if isinstance(plot, Plot):
            _explain(figure.axes[0], plot)
        for kind, date in (("pdf", "CreationDate"), ("svg", "Date")):
            stream = io.BytesIO()
            figure.savefig(stream, format=kind, bbox_inches="tight", metadata={date: None})
            written[f"{plot.name}.{kind}"] = stream.getvalue()
    return written


@contextlib.contextmanager
def _styled(plot: Plot | Bars) -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": plot.name}]), warnings.catch_warnings():
        yield


def _figure(plot: Plot | Bars) -> Figure:
    if isinstance(plot, Bars):
        return _bars(plot)
    figure = Figure(figsize=(4.0, 2.8))
    axes = figure.add_axes((0.185, 0.165, 0.775, 0.8))  # fixed, since an automatic layout would draw everything twice
    for i, line in enumerate(plot.lines):
        _line(axes, line, f"series-{line.number}-{plot.name}-{i}")
    for i, (number, x) in enumerate(plot.marks):
        axes.axvline(x, color=colour(number), linestyle="-.", linewidth=0.8, gid=f"series-{number}-{plot.name}-mark{i}")
    if plot.level is not None:
        axes.axhline(plot.level, color="#8a919a", linewidth=0.8, zorder=1)
    axes.set(xlabel=plot.x_label, ylabel=_printable(plot.y_label))
    axes.xaxis.set_label_coords(0.5, -0.125)
    axes.yaxis.set_label_coords(-0.18, 0.5)
    axes.grid(axis="y")
    _x_axis(axes, plot)
    _y_axis(axes, plot)
    return figure


def _line(axes: Axes, line: Line, name: str) -> None:
    """The page finds an experiment's marks by the start of their ids."""
    tint = colour(line.number)
    known = np.isfinite(line.mean)
    if np.any(line.high > line.low) and not line.dotted:
        axes.fill_between(line.x, line.low, line.high, color=tint, alpha=0.17, linewidth=0, gid=f"{name}-band")
    if line.whiskers:
        axes.vlines(line.x, *np.transpose(line.whiskers), color=tint, alpha=0.4, linewidth=1, gid=f"{name}-whiskers")
    solid = line.whole & (not line.dotted)
    if np.any(known & ~solid):
        axes.plot(line.x, line.mean, ":" if line.dotted else "--", color=tint, linewidth=1.1, gid=f"{name}-broken")
    axes.plot(line.x, np.where(solid, line.mean, np.nan), color=tint, linewidth=1.4, gid=f"{name}-mean")
    padded = np.pad(known, 1)
    has_neighbour = padded[:-2] | padded[2:]
    marks_all = len(known) <= _MOST_MARKERS and not line.dotted
    marked = known if marks_all else known & ~has_neighbour  # a point with no neighbour has no line to show it
    if marked.any():
        axes.plot(line.x[marked], line.mean[marked], "o", color=tint, markersize=3, gid=f"{name}-points")


def _x_axis(axes: Axes, plot: Plot) -> None:
    places = np.unique(np.concatenate([line.x for line in plot.lines]))
    if plot.x_axis == "steps":
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 2.5, 5, 10]))
    elif plot.x_axis == "k":
        axes.set_xscale("log", base=2)
        powers = [2**i for i in range(int(places[-1]).bit_length())]
        axes.set_xticks(powers, [str(k) for k in powers])
        axes.minorticks_off()
    elif plot.x_axis == "decades":  # each point lies between the two probabilities that bound its decade
        edges = ["1", "0.1", "0.01", *(f"1e-{i}" for i in range(3, len(places)))][: len(places)]
        axes.set_xticks(np.arange(len(places) + 1) - 0.5, [*edges, "0"])
        axes.set_xlim(len(places) - 0.5, -0.5)
    else:
        axes.set_xticks(np.linspace(0, 1, 5), [f"{share:.0%}" for share in np.linspace(0, 1, 5)])


def _y_axis(axes: Axes, plot: Plot) -> None:
    values = np.concatenate([part for line in plot.lines for part in (line.low, line.high)])
    low = np.nanmin(values)
    high = np.nanmax(values)
    least = np.min(values, where=values > 0, initial=np.inf)
    if plot.y_axis != "log" or high < 100 * least:
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif low > 0:
        axes.set_yscale("log")
    else:  # a step with no mixed group has a gradient of exactly 0
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(max(least, high / 1e5))))
        axes.set_ylim(low, 1.5 * high)
    axes.minorticks_off()
    if plot.y_axis == "share" and low == high == 0:
        axes.set_ylim(-0.0005, 0.01)
    scale = 100 if plot.y_axis == "share" else 1
    sign = "%" if plot.y_axis == "share" else ""
    small = 0.01 if scale * np.abs(axes.get_ylim()).max() < 0.005 else 0.00099
    axes.yaxis.set_major_formatter(lambda value, _: _tick(scale * value, small) + sign)


def _tick(value: float, small: float) -> str:
    """Below `small`, with an exponent."""
    return re.sub(r"\.?0*e-0*", "e-", f"{value:.3e}") if 0 < abs(value) < small else f"{value:zg}"


def _bars(bars: Bars) -> Figure:
    figure = Figure(figsize=(12.4, 0.95 + 0.32 * len(bars.rows)), layout="constrained")
    axes = figure.add_subplot()
    totals = np.sum(list(bars.parts.values()), axis=0)
    places = np.arange(len(bars.rows))
    left = np.zeros(len(bars.rows))
    drawn = []
    for i, (name, lengths) in enumerate(bars.parts.items()):
        tint = "#c9cdd3" if name == "other" else _PHASE_COLOURS[i % len(_PHASE_COLOURS)]
        drawn.append(axes.barh(places, lengths, 0.7, left=left, color=tint))
        shares = [
            f"{x / total:.0%}" if x > 0.04 * totals.max() else "" for x, total in zip(lengths, totals, strict=True)
        ]
        axes.bar_label(drawn[-1], shares, label_type="center", color="black" if i else "white")
        left = left + lengths
    axes.set_yticks(places, [_short(row) for row in bars.rows])
    axes.set(xlabel=bars.x_label, xlim=(0, 1.02 * totals.max()))
    axes.invert_yaxis()
    figure.legend(
        [row[0] for row in drawn], [_short(name) for name in bars.parts], loc="outside upper right", ncols=len(drawn)
    )
    return figure


def _explain(axes: Axes, plot: Plot) -> None:
    handles = [Line2D([], [], color=colour(line.number), linestyle=":" if line.dotted else "-") for line in plot.lines]
    labels = [_short(line.label) for line in plot.lines]
    columns = max(1, min(3, 54 // (max(map(len, labels)) + 6)))
    axes.legend(handles, labels, loc="upper center", bbox_to_anchor=(0.45, -0.2), ncols=columns)
    axes.set_title(_short(plot.title), fontsize=10)


def _short(text: str) -> str:
    return textwrap.fill(_printable(text), 48)


def _printable(text: str) -> str:
    """XML forbids control characters."""
    return "".join(character if character.isprintable() else " " for character in text)

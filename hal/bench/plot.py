"""A run's results as a bar chart of time over the hardware floor."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from hal import HalError
from hal.bench.report import Report, Row

PEER = "fastest peer"
COLOURS = {"hal": "#0b6bcb", "hal-triton": "#7db7f0", PEER: "#9a9a9a"}


def check_format(path: Path) -> None:
    formats = sorted(FigureCanvasBase.get_supported_filetypes())
    if path.suffix[1:].lower() not in formats:
        raise HalError(f"cannot plot to {path}: its suffix must be one of {', '.join(formats)}")


def write_plot(report: Report, path: Path) -> None:
    bars = [_bars(row) for row in report.rows.values()]
    series = [name for name in COLOURS if any(name in row for row in bars)]
    height = 0.8 / max(1, len(series))
    figure = Figure(
        figsize=(9, 1.6 + len(bars) * (0.12 + 0.15 * len(series))), layout="constrained"
    )
    axes = figure.subplots()
    for offset, name in enumerate(series):
        found = {index: row[name] for index, row in enumerate(bars) if name in row}
        places = [index - 0.4 + (offset + 0.5) * height for index in found]
        widths = [ratio for ratio, _ in found.values()]
        drawn = axes.barh(places, widths, height, color=COLOURS[name], label=name)
        axes.bar_label(drawn, [label for _, label in found.values()], padding=3, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--", label="floor")
    axes.set_yticks(range(len(bars)), list(report.rows), fontsize=8)
    axes.set_ylim(len(bars) - 0.5, -0.5)
    axes.margins(x=0.2)
    axes.set_xlabel("time / hardware floor (shorter is faster)")
    axes.set_title(f"{report.title}\n{report.timer}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=150)


def _bars(row: Row) -> dict[str, tuple[float, str]]:
    """Length and label, by series."""
    bars = {name: (0.0, "failed") for name in row.faults if name in COLOURS}
    for name, time in row.times.items():
        if name in COLOURS:
            bars[name] = time / row.floor, f"{time:.0f} µs"
    if row.peers:
        name, time = next(iter(row.peers.items()))
        bars[PEER] = time / row.floor, f"{time:.0f} µs, {name}"
    return bars

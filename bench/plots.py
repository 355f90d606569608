"""One SVG for a run, with a panel for each timed row."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from .results import Results
from .tables import pick, title


def draw(results: Results, path: Path) -> None:
    rows = dict.fromkeys(series.row for series in results.series if series.samples)
    timed = [row for row in rows if title(row).endswith(", ms") and row != "describe"]
    if not timed:
        return
    names = (series.subject for series in results.series)
    subjects = list(dict.fromkeys("stock" if name.startswith("stock") else name for name in names))
    across = min(len(timed), 4)
    down = -(-len(timed) // across)
    figure = Figure(figsize=(3.2 * across, 2.7 * down + 0.5), layout="constrained")
    legend = {}
    for index, row in enumerate(timed):
        axes = figure.add_subplot(down, across, index + 1, xscale="log", yscale="log", xlabel="nodes")
        counts = sorted({series.nodes for series in results.series if series.row == row})
        for colour, subject in enumerate(subjects):
            points = [s for nodes in counts if (s := pick(results, row, nodes, subject)) and s.samples]
            if points:
                xs, (lows, highs) = [s.nodes for s in points], zip(*(s.quartiles() for s in points))
                [legend[subject]] = axes.plot(xs, [s.median() for s in points], "o-", ms=4, color=f"C{colour}")
                axes.fill_between(xs, lows, highs, alpha=0.2, color=f"C{colour}", linewidth=0)
        axes.set_title(title(row).replace("`", ""), fontsize=9)
        axes.set_xticks(counts, map(str, counts))
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.4)))
        axes.grid(alpha=0.3)
    figure.get_layout_engine().set(rect=(0, 0, 1, 1 - 0.4 / figure.get_figheight()))
    figure.legend(legend.values(), legend.keys(), loc="upper center", ncols=len(legend), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fenceline"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})

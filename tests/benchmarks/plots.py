"""Draws the tables of docs/figures.md into docs/images: `python -m tests.benchmarks.plots`."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"


def table(first_cells):
    """The rows of cells of the table whose heading begins so, with the heading first."""
    lines = re.search(rf"^{re.escape(first_cells)}.*\n(\|.*\n)+", PAGE, re.M)[0].splitlines()
    return [line.strip("| ").split(" | ") for line in (lines[0], *lines[2:])]


def numbers(cell):
    return [float(number) for number in re.findall(r"\d+\.\d+", cell)]


def speed(figure):
    rows = [row for row in table("| Work | Default |")[1:] if row[5].startswith("SGLang")]
    axes = figure.subplots()
    for column, offset, label in ((2, -0.2, "default"), (4, 0.2, "verify=False")):
        median, low, high = zip(*(numbers(row[column]) for row in rows))
        spread = [[m - a for m, a in zip(median, low)], [b - m for m, b in zip(median, high)]]
        axes.barh([at + offset for at in range(len(rows))], median, 0.4, xerr=spread, label=label)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), [row[0].replace("`", "") for row in rows])
    axes.set_xlabel("Speed over SGLang; left of the line kvstate is slower")
    axes.invert_yaxis()
    axes.legend()


def hit_rates(figure, first_cells, unit):
    heading, *rows = table(first_cells)
    sizes = [cell.removesuffix(" tokens") for cell in heading[1:]]
    for axes, row in zip(figure.subplots(1, 2, sharey=True), rows):
        for policy, rates in zip(("lru (default)", "adaptive"), zip(*map(numbers, row[1:]))):
            axes.plot(sizes, rates, marker="o", label=policy)
        axes.set(title=row[0], xlabel=unit, ylim=(0, 70))
    figure.axes[0].set_ylabel("Hit rate, %")
    figure.axes[0].legend()


PAGE = (DOCS / "figures.md").read_text()
PLOTS = {
    "speed": speed,
    "hit-rates": lambda figure: hit_rates(figure, "| Trace |", "Tokens in the pool"),
    "hybrid": lambda figure: hit_rates(figure, "| Model and trace |", "Memory"),
}

if __name__ == "__main__":
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvstate"})
    for name, draw in PLOTS.items():
        figure = Figure(figsize=(8, 3.4), layout="constrained")
        draw(figure)
        figure.savefig(DOCS / "images" / f"{name}.svg", metadata={"Date": None})

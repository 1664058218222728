"""Hit rate against pool size, as a picture."""

from importlib.util import find_spec
from pathlib import Path

from kvstate.errors import InvalidArgument
from kvstate.simulate.sweep import Sweep

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_LABELS = 10


def check_can_plot(path: Path) -> None:
    """For asking before a long run, not after it."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InvalidArgument(f"the name of a plot must end in {', '.join(_SUFFIXES)}, not {path}")
    if find_spec("matplotlib") is None:
        raise InvalidArgument("plots need matplotlib: pip install 'kvstate[plot]'")


def plot(result: Sweep, path: Path, *, title: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(7, 4.2), dpi=150, layout="constrained")
    axes = figure.subplots()
    for index, policy in enumerate(dict.fromkeys(run.policy for run in result.runs)):
        runs = [run for run in result.runs if run.policy == policy]
        sizes, rates = [run.size for run in runs], [run.hit_rate for run in runs]
        (line,) = axes.plot(sizes, rates, marker="osD^"[index % 4], label=policy)
        if (enough := result.enough[policy]) and len(runs) > 1:
            label = f"enough for {policy} ({enough.label})"
            axes.axvline(enough.size, color=line.get_color(), linestyle=":", label=label)
    label = f"unlimited pool ({result.ceiling:.1%})"
    axes.axhline(result.ceiling, color="0.35", linestyle="--", linewidth=1, label=label)
    axes.set_xscale("log")
    labels = {run.size: run.label for run in result.runs}
    ticks = sorted(labels)
    ticks = ticks[:: -(-len(ticks) // _MOST_LABELS)]
    axes.set_xticks(ticks, [labels[tick] for tick in ticks])
    axes.minorticks_off()
    axes.set_ylim(0, max(result.ceiling, 0.01) * 1.08)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    unit = "memory" if result.runs[0].memory_bytes else "pool size (tokens)"
    axes.set(xlabel=unit, ylabel="prompt tokens reused")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)

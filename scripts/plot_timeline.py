#!/usr/bin/env python3
"""Draw the timeline in each line of `examples/overlap.py --json --timeline`, as one SVG file."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

COLORS = {"route and dispatch": "#D55E00", "gate and up": "#0072B2", "down": "#009E73", "combine": "#CC79A7"}


def draw(axes: Axes, result: dict[str, Any]) -> None:
    """A transfer has its SMs until the first product's last programs start, and once the second's first have ended."""
    timeline = result["timeline"]
    movers, products = timeline["transfer_sms"], timeline["tiles"]
    for tiles, name in zip(products, ("gate and up", "down"), strict=True):
        bars: dict[int, list[tuple[float, float]]] = {}
        for program, _, ready, stored in tiles:
            bars.setdefault(program, []).append((ready, stored - ready))
        # The programs that share their SMs with a transfer come first.
        order = sorted(bars.values(), key=lambda own: own[-1][0] if name == "down" else -own[0][0])
        for row, own in enumerate(order):
            axes.broken_barh(own, (row - 0.4, 0.8), facecolor=COLORS[name], linewidth=0, rasterized=True)
        for row, own in enumerate(order[:movers]):
            start, end = (0, own[0][0]) if name != "down" else (own[-1][0] + own[-1][1], timeline["end_us"])
            color = COLORS["combine" if name == "down" else "route and dispatch"]
            axes.broken_barh([(start, end - start)], (row - 0.4, 0.8), facecolor=color)
    axes.axvline(result["series_us"], color="black", linestyle=":")
    axes.text(result["series_us"], len(order) - 2, "in series ", ha="right")
    axes.set(title=result["preset"], ylabel="a rank's SMs", yticks=[], xlim=(0, 1.02 * result["series_us"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    results = [json.loads(line) for line in args.results.read_text(encoding="utf-8").splitlines()]
    figure = Figure(figsize=(9, 0.6 + 1.9 * len(results)), layout="constrained")
    for axes, result in zip(figure.subplots(len(results), squeeze=False)[:, 0], results, strict=True):
        draw(axes, result)
    axes.set_xlabel("us, modelled" if results[0]["scale_model"] else "us")
    figure.legend(
        handles=[Patch(color=color, label=name) for name, color in COLORS.items()], loc="outside upper center", ncols=4
    )
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "laneway"}):
        figure.savefig(args.picture, dpi=200, metadata={"Date": None})


if __name__ == "__main__":
    main()

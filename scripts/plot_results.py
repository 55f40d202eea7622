#!/usr/bin/env python3
"""Draw each file of `laneway bench --json` results, or of `laneway plan --json --replicas N`, as an SVG beside it."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

FORMAT_VERSION = 1
MAX_ROWS = 32
ROW_INCHES = 2.8
# What can differ between results. The first that does is the horizontal axis, and the others make rows of panels.
AXES = {
    "bytes": "bytes to each rank",
    "tokens": "tokens a rank",
    "sms": "SMs a rank",
    "skew": "skew",
    "latency": "added round trip, us",
    "model": "model",
    "ranks": "ranks",
    "mode": "mode",
}
LOGARITHMIC = ("bytes", "tokens")
FLAGS = (
    *("window", "backward", "weighted", "eager", "send_only", "masks", "graph"),
    *("fp8", "mxfp8", "ue8m0", "nvfp4_dispatch", "column_major_scales", "mxfp8_combine", "nvfp4"),
)
STYLES = {
    "laneway": ("#0072B2", "o", "-"),
    "against": ("#D55E00", "s", "-"),
    "all_to_all": ("#CC79A7", "^", "-"),
    "one_sided": ("#009E73", "D", "-"),
    "floor": ("#666666", "x", ":"),
    "link": ("#000000", "+", "--"),
}

Json = dict[str, Any]


@dataclass(frozen=True)
class Point:
    place: dict[str, Any]  # on each of AXES
    contender: str
    name: str
    step: str
    microseconds: float


def mode_of(result: Json) -> str:
    mode = [
        result["algorithm"].upper(),
        result["layout"],
        result["dtype"],
        *(flag for flag in FLAGS if result.get(flag)),
        *(f"{key} {result[key]}" for key in ("signal_rows", "signal_columns") if key in result),
        *(["invariant"] if result["algorithm"] == "ht" and result.get("sum") == "invariant" else []),
    ]
    usual = {
        "alignment": min(result["alignment"], 1),
        "max_tokens": result["tokens"],
        "team_size": result["ranks"],
        "combine_sms": result["dispatch_sms"],
        "routing": None,
        "replicas": None,
        "fit": None,
        "link_gb_per_s": None,
    }
    if speed := result.get("scale_model", {}).get("nvlink_gb_per_s"):
        mode.append(f"at {speed:g} GB/s")
    return " ".join([*mode, *(f"{key}={result[key]}" for key, value in usual.items() if result.get(key) != value)])


def model_of(result: Json) -> str:
    return str(result.get("preset", f"hidden {result['hidden']}, top-{result['topk']} of {result['experts']}"))


def place_of(result: Json) -> dict[str, Any]:
    if "bytes" in result:
        return {key: result[key] for key in ("bytes", "sms", "ranks")}
    paced = {"latency": result["scale_model"]["added_latency_us"]} if "scale_model" in result else {}
    return {
        "tokens": result["tokens"],
        "sms": result["dispatch_sms"],
        "skew": result["skew"],
        **paced,
        "model": model_of(result),
        "ranks": result["ranks"],
        "mode": mode_of(result),
    }


def points_of(result: Json) -> Iterator[Point]:
    for contender, score in {"laneway": result, **result.get("baselines", {})}.items():
        for step in ("dispatch", "combine", "exchange"):
            if step in score:
                yield Point(place_of(result), contender, score["name"], step, score[step]["median_us"])


def parse_line(number: int, line: str) -> Json:
    try:
        result: Json = json.loads(line)
    except json.JSONDecodeError:
        raise ValueError(f"line {number} is not whole JSON") from None
    return result


def has_times(result: Json) -> bool:
    return not result.get("emulated", True)


def read_results(path: Path) -> list[Json]:
    """Other lines are passed over, since a log may hold the progress too, and a report the failure that ended it."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    objects = [parse_line(number, line) for number, line in enumerate(lines, 1) if line.startswith("{")]
    results = [result for result in objects if "failure" not in result]
    if not results:
        raise ValueError("it has no results. Write it with `laneway bench --json`")
    if any(result["format_version"] > FORMAT_VERSION for result in results):
        raise ValueError(f"its format is later than version {FORMAT_VERSION}. Update Laneway")
    timed = [result for result in results if has_times(result)]
    if len(timed) < len(results) and not any("replicas" in result for result in results):
        raise ValueError(
            "it has results without times, from the emulator or from `laneway plan`, and none with --replicas"
        )
    if len({(result["device"], "bytes" in result, "scale_model" in result) for result in timed}) > 1:
        raise ValueError("it mixes kinds of GPU, or --bytes or --scale-model with other results. Split it")
    return results


def short(number: float, _position: int | None = None) -> str:
    for suffix, unit in (("M", 2**20), ("K", 2**10)):
        if number >= unit and number % unit == 0:
            return f"{number / unit:g}{suffix}"
    return f"{number:g}"


def words(place: dict[str, Any], keys: list[str]) -> str:
    return ", ".join(place[key] if isinstance(place[key], str) else f"{AXES[key]}: {place[key]:g}" for key in keys)


def draw_panel(panel: Axes, points: list[Point], axis: str) -> None:
    named = isinstance(points[0].place[axis], str)
    for contender, name in dict.fromkeys((point.contender, point.name) for point in points):
        own = [point for point in points if (point.contender, point.name) == (contender, name)]
        if not named:
            own.sort(key=lambda point: point.place[axis])
        color, marker, line = STYLES.get(contender, ("black", ".", "-"))
        across, up = [point.place[axis] for point in own], [point.microseconds for point in own]
        panel.plot(across, up, color=color, marker=marker, linestyle="" if named else line, markersize=4, label=name)
    panel.set_yscale("log")
    panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    panel.yaxis.set_major_formatter(FuncFormatter(lambda number, _: f"{number:g}"))
    panel.yaxis.set_minor_formatter(NullFormatter())
    if axis in LOGARITHMIC:
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter(FuncFormatter(short))
    if named:
        panel.tick_params(axis="x", labelrotation=90)
    panel.set_xlabel(AXES[axis])
    panel.set_ylabel("microseconds")
    panel.grid(alpha=0.3)


def caveat_of(results: list[Json]) -> str:
    if "scale_model" in results[0]:
        return ". These times are modelled: an eighth of each rank ran on one GPU."
    shared = any(result["ranks_share_gpu"] for result in results)
    return ". The ranks shared one GPU, so these are not NVLink times." if shared else ""


def require_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"it needs {rows} rows of panels, and the limit is {MAX_ROWS}. Split it")


def draw_times(figure: Figure | SubFigure, results: list[Json]) -> int:
    """Return the rows of panels."""
    points = [point for result in results for point in points_of(result)]
    if not points:
        raise ValueError("nothing in it ran")
    keys = list(points[0].place)
    axis, *varying = [key for key in keys if len({point.place[key] for point in points}) > 1] or keys[:1]
    rows = list(dict.fromkeys(words(point.place, varying) for point in points))
    require_rows(len(rows))
    steps = list(dict.fromkeys(point.step for point in points))
    for row, panels in zip(rows, figure.subplots(len(rows), len(steps), squeeze=False), strict=True):
        for step, panel in zip(steps, panels, strict=True):
            draw_panel(panel, [p for p in points if (words(p.place, varying), p.step) == (row, step)], axis)
            panel.set_title(f"{row}: {step}" if row else step)
    legend = {line.get_label(): line for panel in figure.axes for line in panel.lines}
    figure.legend(handles=list(legend.values()), loc="outside lower center", ncols=len(legend), frameon=False)
    fixed = [key for key in keys if key != axis and key not in varying]
    figure.suptitle(f"{words(points[0].place, fixed)}\n{results[0]['device']}{caveat_of(results)}", wrap=True)
    return len(rows)


def load_title(result: Json) -> str:
    routing = result.get("routing", f"{model_of(result)}, skew {result['skew']:g}")
    return (
        f"{routing}\nfitted on {result.get('fit', 'the same routing')}\n"
        f"{result['algorithm'].upper()}, {result['tokens']} tokens a rank, spare slots: {result['replicas']}"
    )


def draw_load(panel: Axes, result: Json) -> None:
    for name, suffix, color, shift in (("in order", "_before", "#999999", -0.2), ("placed", "", "#0072B2", 0.2)):
        rows = result[f"rank_rows{suffix}"]
        label = f"{name}: {result[f'imbalance{suffix}']:.2f}"
        panel.bar([rank + shift for rank in range(len(rows))], rows, width=0.4, color=color, label=label)
    panel.axhline(sum(rows) / max(len(rows), 1), color="black", linestyle=":", linewidth=1)
    panel.margins(y=0.2)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panel.set(title=load_title(result), xlabel="rank", ylabel="rows")
    panel.legend(loc="upper center", ncols=2, frameon=False)


def draw_loads(figure: Figure | SubFigure, results: list[Json]) -> int:
    """Return the rows of panels. Results that differ only in what leaves the loads alone share one."""
    cases = list({(load_title(result), *result["rank_rows"]): result for result in results}.values())
    columns = min(len(cases), 2)
    rows = math.ceil(len(cases) / columns)
    require_rows(rows)
    for index, result in enumerate(cases, 1):
        draw_load(figure.add_subplot(rows, columns, index), result)
    figure.suptitle("The rows that each rank's experts compute, and the busiest rank's over the mean (dotted)")
    return rows


def draw(results: list[Json]) -> Figure:
    """Times are drawn if all results have them, and below those the loads of the results with a table."""
    parts = [(draw_times, results)] if all(map(has_times, results)) else []
    if placed := [result for result in results if "replicas" in result]:
        parts.append((draw_loads, placed))
    figure = Figure(layout="constrained")
    grid = figure.add_gridspec(len(parts), 1)
    areas: list[Figure | SubFigure] = [figure]
    if len(parts) > 1:
        areas = [figure.add_subfigure(grid[row]) for row in range(len(parts))]
    inches = [1 + ROW_INCHES * fill(area, own) for area, (fill, own) in zip(areas, parts, strict=True)]
    grid.set_height_ratios(inches)
    figure.set_size_inches(9, sum(inches))
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev plot", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    # The same results give the same bytes, and a name from a result stays text.
    mpl.rcParams.update({"svg.hashsalt": "laneway", "svg.fonttype": "none", "text.parse_math": False, "font.size": 9})
    for path in parser.parse_args().results:
        try:
            draw(read_results(path)).savefig(path.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
        except KeyError as error:
            sys.exit(f"Cannot draw {path}: a result lacks {error}. Write it with `laneway bench --json`.")
        except (AttributeError, TypeError):
            sys.exit(
                f"Cannot draw {path}: a result has a value of the wrong type. Write it with `laneway bench --json`."
            )
        except (OSError, ValueError) as error:
            sys.exit(f"Cannot draw {path}: {error}.")
        print(path.with_suffix(".svg"))


if __name__ == "__main__":
    main()

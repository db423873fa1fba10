"""Turns the JSON of `python -m benchmarks --json` into Markdown tables and a chart."""

import argparse
import json
import statistics
from collections.abc import Iterable
from pathlib import Path

from .measure import Row
from .table import describe, is_short


def _by_op(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row["op"], []).append(row)
    return groups


def _figure(value: float | None, unit: str = "", missed: bool = False) -> str:
    if value is None:
        return ""
    text = (f"{value:,.0f}" if value >= 100 else f"{value:.{3 if value >= 1 else 2}g}") + unit
    return f"**{text}**" if missed else text


def _markdown(header: list[str], lines: Iterable[list[str]]) -> str:
    escaped = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(
        f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *escaped)
    )


def row_table(rows: list[Row]) -> str:
    """Each row in full. A ratio under its goal is in bold."""

    def line(row: Row) -> list[str]:
        missed = bool(row["goal"] and row["ratio"] and row["ratio"] < row["goal"])
        return [
            *(f"`{row['op']}`", describe(row), _figure(row["ours_ms"]), _figure(row["floor_ms"])),
            *(
                _figure(row["peak_mb"] and round(row["peak_mb"], 1)),
                _figure(row["ratio"], "x", missed),
            ),
            *(_figure(row["goal"], "x"), row.get("fastest_peer", "")),
            _figure(row.get("peer_ratio"), "x", is_short(row)),
        ]

    header = ["Op", "Case", "ms", "Floor, ms", "Peak, MB", "Over torchvision", "Goal"]
    return _markdown([*header, "Fastest peer", "Over it"], map(line, rows))


def sweep_table(rows: list[Row]) -> str:
    """A line for each op. The lowest ratio leaves out the cells that need only parity."""

    def line(op: str, cells: list[Row]) -> list[str]:
        ratios = [cell["peer_ratio"] for cell in cells if cell["peer_goal"] == 2]
        spread = [_figure(pick(ratios), "x") if ratios else "" for pick in (min, statistics.median)]
        return [f"`{op}`", str(len(cells)), *spread, str(sum(map(is_short, cells)))]

    groups = _by_op(row for row in rows if "peer_ratio" in row)
    header = ["Op", "Cells", "Lowest", "Median", "Short cells"]
    return _markdown(header, (line(op, cells) for op, cells in groups.items()))


def draw_chart(rows: list[Row], title: str, path: Path) -> None:
    """A dot for each row of each op, at its ratio over the fastest peer."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    groups = _by_op(row for row in rows if row.get("peer_goal"))
    ratios = {op: [row["peer_ratio"] for row in group] for op, group in groups.items()}
    figure = Figure(figsize=(7.5, 1.2 + 0.22 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for op in sorted(ratios, key=lambda op: statistics.median(ratios[op])):
        axes.plot(ratios[op], [op] * len(ratios[op]), "o", color="#1f6fb2", alpha=0.7, markersize=5)
    axes.axvline(2, color="#c0392b", linestyle="--", linewidth=1)
    axes.set(xscale="log", xlabel="Speed over the fastest peer; a dot for each case")
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100, 200, 500) if tick <= axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.minorticks_off()
    axes.margins(y=0.02)
    axes.grid(color="#e6e6e6")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "rcnn_ops"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file")
    parser.add_argument("--chart", type=Path, help="an .svg or .png file to draw; needs matplotlib")
    arguments = parser.parse_args()
    try:
        run = json.loads(arguments.results.read_bytes())
        rows = run["rows"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{arguments.results} is not the output of a run with --json: {error!r}")
    if wrong := [row for row in rows if "error" in row]:
        parser.error(f"{wrong[0]['op']} failed for {describe(wrong[0])}")
    if any("seed" in row for row in rows):
        print(sweep_table(rows), row_table(list(filter(is_short, rows))), sep="\n\n")
    else:
        print(row_table(rows))
    if arguments.chart:
        cpu = f"{run['processor']}, {run['isa']}, {run['threads']} threads"
        draw_chart(rows, cpu if run["device"] == "cpu" else run["device"], arguments.chart)


if __name__ == "__main__":
    main()

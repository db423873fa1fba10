"""Rows as text."""

from .measure import Row

LINE = "{:<24} {:<58} {:>9} {:>11} {:>7} {:>5} {:>25} {:>7} {:>9} {:>8} {:>6}"
HEADER = LINE.format(
    *("op", "case", "ours ms", "torchvision", "ratio", "goal", "fastest peer", "ratio"),
    *("floor ms", "peak MB", "kept"),
)


def is_short(row: Row) -> bool:
    return bool(row.get("peer_goal")) and row["peer_ratio"] < row["peer_goal"]


def describe(row: Row) -> str:
    label = row["case"] + f", {row['interface']}" * (row["interface"] != "eager")
    return label + (f", {row['threads']} thr, seed {row['seed']}" if "seed" in row else "")


def format_row(row: Row, with_peers: bool = False) -> str:
    if "error" in row:
        return f"{row['op']} {describe(row)}: FAILED\n{row['error']}"

    def cell(key: str, pattern: str) -> str:
        return "" if row.get(key) is None else pattern.format(row[key])

    line = LINE.format(
        *(row["op"], describe(row), cell("ours_ms", "{:.4f}"), cell("torchvision_ms", "{:.4f}")),
        *(cell("ratio", "{:.1f}x"), cell("goal", "{:g}x"), cell("fastest_peer", "{}")),
        cell("peer_ratio", "{:.1f}x") + "!" * is_short(row),
        *(cell("floor_ms", "{:.4f}"), cell("peak_mb", "{:.1f}"), cell("kept", "{}")),
    )
    line += cell("ours_graph_ms", "  in a graph {:.4f}") + cell("torchvision_graph_ms", " : {:.4f}")
    for name, peer in row["peers"].items() if with_peers else ():
        ratio = peer["ms"] / row["ours_ms"]
        line += (
            f"\n  {name:<28} {peer['ms']:>11.4f} ms {ratio:>8.1f}x   agrees {peer['agreement']:.1%}"
        )
    return line

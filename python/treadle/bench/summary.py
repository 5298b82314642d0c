"""What the cases of a run come to together. A ratio above 1 is in treadle's favour."""

import importlib
import statistics
from typing import Any

Rows = list[dict[str, Any]]
BEST_PEER = "the fastest peer"


def beside_treadle(rows: Rows) -> dict[str, Rows]:
    """For each peer, the cases that both it and treadle got right, with `ours` and `ratio`."""
    timed = [row for row in rows if "us" in row and "failure" not in row]
    ours = {row["case"]: row["us"] for row in timed if row["provider"] == "treadle"}
    peers: dict[str, Rows] = {}
    fastest: dict[str, dict[str, Any]] = {}
    for row in timed:
        if row["case"] in ours and not row["provider"].startswith("treadle"):
            pair = row | {"ours": ours[row["case"]], "ratio": row["us"] / ours[row["case"]]}
            peers.setdefault(row["provider"], []).append(pair)
            fastest[row["case"]] = min(fastest.get(row["case"], pair), pair, key=lambda pair: pair["us"])
    return peers | ({BEST_PEER: list(fastest.values())} if len(peers) > 1 else {})


def summary(rows: Rows) -> str:
    lines = []
    for peer, pairs in beside_treadle(rows).items():
        theirs, ours = (sum(pair["count"] * pair[key] for pair in pairs) for key in ("us", "ours"))
        mean = statistics.geometric_mean(pair["ratio"] for pair in pairs)
        worst = min(pairs, key=lambda pair: pair["ratio"])
        lines.append(
            f"  {peer:16} {len(pairs):4} cases, {theirs:.1f} us in all; time / treadle's: total {theirs / ours:.2f},"
            f" geometric mean {mean:.2f}, least {worst['ratio']:.2f} ({worst['case']})"
        )
    return "\n".join(lines)


def plot_ratios(rows: Rows, title: str, path: str) -> None:
    """A bar for each case, from 1 to the fastest peer's time over treadle's."""
    peers = beside_treadle(rows)
    if not peers:
        raise ValueError("there is nothing to plot: no case was timed on both treadle and a peer")
    *_, pairs = peers.values()
    figure = importlib.import_module("matplotlib.figure").Figure(figsize=(10, 1.5 + 0.2 * len(pairs)), layout="tight")
    axes = figure.subplots()
    colours = ["tab:blue" if pair["ratio"] >= 1 else "tab:red" for pair in pairs]
    bars = axes.barh(range(len(pairs)), [pair["ratio"] - 1 for pair in pairs], left=1, color=colours)
    axes.bar_label(bars, [f"{pair['ratio']:.2f}  {pair['provider']}" for pair in pairs], padding=3, fontsize=8)
    axes.set_yticks(range(len(pairs)), [f"{pair['case']:.70}" for pair in pairs], fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.use_sticky_edges = False
    axes.set(xlabel="the fastest peer's time / treadle's", title=title, xmargin=0.3, ylim=(len(pairs), -1))
    figure.savefig(path)

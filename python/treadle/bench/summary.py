"""What the cases of a suite come to together."""

import statistics
from typing import Any


def summary(rows: list[dict[str, Any]]) -> str:
    """For each peer, over the cases that both it and treadle got right. A ratio above 1 is in treadle's favour."""
    timed = [row for row in rows if "us" in row and "failure" not in row]
    ours = {row["case"]: row["us"] for row in timed if row["provider"] == "treadle"}
    lines = []
    for provider in dict.fromkeys(row["provider"] for row in timed):
        shared = [row for row in timed if row["provider"] == provider and row["case"] in ours]
        if not shared:
            continue
        total = sum(row["count"] * row["us"] for row in shared)
        line = f"  {provider:16}{total:12.1f} us in all, over {len(shared)} cases"
        if provider != "treadle":
            ratios = {row["case"]: row["us"] / ours[row["case"]] for row in shared}
            worst = min(ratios, key=ratios.__getitem__)
            line += (
                f"; time / treadle's: total {total / sum(row['count'] * ours[row['case']] for row in shared):.2f},"
                f" geometric mean {statistics.geometric_mean(ratios.values()):.2f}, least {ratios[worst]:.2f} ({worst})"
            )
        lines.append(line)
    return "\n".join(lines)

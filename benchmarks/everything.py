"""Runs every benchmark that has a peer, and writes the table and chart of docs/performance.md, worst ratio first."""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from html import escape
from pathlib import Path

from reference import RESULTS

HERE = Path(__file__).resolve().parent
PAGE, CHART = HERE.parent / "docs/performance.md", HERE.parent / "docs/performance.svg"
#: Each script, and whether it has peers in environments of their own.
SCRIPTS = {"compare.py": True, "ops.py": False, "compat.py": True, "media.py": False, "remote.py": True}
TABLE = re.compile(r"(<!-- everything.py -->\n).*(<!-- end -->)", re.DOTALL)
GOAL = 2
LABEL_WIDTH, PLOT_WIDTH, ROW_HEIGHT, LEAST, MOST = 340, 480, 14, 0.5, 64  # the last two are ratios


def ratio(row):
    return row["rate"] / row["peer_rate"]


def table(rows):
    def pair(values, digits):
        return " / ".join(f"{value:,.{digits if value < 100 else 0}f}" for value in values or ())

    lines = [
        "| Path | Ratio | Samples a second | Fastest peer | CPU µs a sample, ours / its | Peak MB, ours / its |",
        "|---|---|---|---|---|---|",
    ]
    for row in rows:
        cells = row["path"], f"{ratio(row):.2f}x", f"{row['rate']:,.0f}", f"{row['peer']}, {row['peer_rate']:,.0f}"
        lines.append(f"| {' | '.join([*cells, pair(row.get('cpu'), 1), pair(row.get('memory'), 0)])} |")
    return "\n".join(lines) + "\n"


def chart(rows):
    """A bar from 1 to each ratio, on a logarithmic axis."""

    def x(value):
        return round(LABEL_WIDTH + PLOT_WIDTH * math.log(min(max(value, LEAST), MOST) / LEAST) / math.log(MOST / LEAST))

    width, height = LABEL_WIDTH + PLOT_WIDTH + 50, (len(rows) + 3) * ROW_HEIGHT
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for tick in (2**power for power in range(-1, 7)):
        parts.append(f'<path d="M{x(tick)} 20V{height}" stroke="{"#333" if tick in (1, GOAL) else "#ddd"}"/>')
        parts.append(f'<text x="{x(tick)}" y="14" text-anchor="middle">{tick}x</text>')
    for number, row in enumerate(rows, 2):
        y, value = number * ROW_HEIGHT, ratio(row)
        colour = "#2a7f62" if value >= GOAL else "#d9a441" if value >= 1 else "#c0392b"
        parts.append(f'<text x="{LABEL_WIDTH - 6}" y="{y + 4}" text-anchor="end">{escape(row["path"])}</text>')
        parts.append(f'<path d="M{x(1)} {y}H{x(value)}" stroke="{colour}" stroke-width="10"/>')
        parts.append(f'<text x="{max(x(value), x(1)) + 4}" y="{y + 4}">{value:.1f}</text>')
    font = 'font-family="sans-serif" font-size="11"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {font}>'
    return "\n".join([opening, *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", help=f"any of {', '.join(SCRIPTS)}; all by default")
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".peers", help="the peers' environments")
    parser.add_argument("--results", type=Path, help="keep the rows here, where a later run replaces only its own")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = options.results or Path(scratch, "results.jsonl")
        for script in options.scripts or SCRIPTS:
            command = [sys.executable, HERE / script, *(["--peers", options.peers] if SCRIPTS[script] else [])]
            subprocess.run(command, check=True, env=os.environ | {RESULTS: str(results)})
        latest = {row["path"]: row for row in map(json.loads, results.read_text().splitlines())}
    rows = sorted(latest.values(), key=ratio)
    PAGE.write_text(TABLE.sub(lambda match: match[1] + table(rows) + match[2], PAGE.read_text()))
    CHART.write_text(chart(rows))


if __name__ == "__main__":
    main()

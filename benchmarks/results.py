"""docs/performance.csv, which has the latest figures of every path against its fastest peer."""

import csv
import re
from datetime import date
from pathlib import Path

import inputs
from reference import IS_QUICK, ROOT

DOCS = ROOT / "docs"
COLUMNS = (
    *("row", "ratio", "samples_per_s", "peer", "peer_samples_per_s", "other_peers"),
    *("cpu_us", "peer_cpu_us", "peak_mb", "peer_peak_mb", "hardware", "images", "date"),
)


def add_options(parser, always_saves=False):
    if always_saves:
        parser.set_defaults(save=True)
    else:
        parser.add_argument("--save", action="store_true", help="put the figures in performance.csv")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of performance.csv, .md and .svg")
    parser.add_argument("--hardware", help="what to save as the machine, where /proc/cpuinfo says too little")


def load(docs):
    with (docs / "performance.csv").open(newline="") as file:
        return {row["row"]: row for row in csv.DictReader(file)}


def processor():
    named = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return named[1] if named else "an unnamed processor"


def rounded(value):
    return f"{value:.{1 if value < 1000 else 0}f}"


def save(options, name, rate, peer_rates, has_images=True, **costs):
    """Adds or replaces one row, if `--save` was given."""
    if not options.save:
        return
    if IS_QUICK and options.docs.resolve() == DOCS:
        raise SystemExit("A quick run's figures mean nothing: give --docs a copy of the folder")
    if (scale := getattr(options, "scale", 1)) != 1:
        name += f", at {scale:g} times the size"
    best, *others = sorted(peer_rates, key=peer_rates.get, reverse=True)
    rows = load(options.docs)
    rows[name] = {
        "row": name,
        "ratio": f"{rate / peer_rates[best]:.2f}",
        "samples_per_s": rounded(rate),
        "peer": best,
        "peer_samples_per_s": rounded(peer_rates[best]),
        "other_peers": "; ".join(f"{peer} {rounded(peer_rates[peer])}" for peer in others),
        **{column: rounded(cost) for column, cost in costs.items()},
        "hardware": options.hardware or f"{options.threads} cores of {processor()}",
        "images": inputs.described(options.images) if has_images else "",
        "date": date.today().isoformat(),
    }
    with (options.docs / "performance.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[name] for name in sorted(rows, key=str.lower))

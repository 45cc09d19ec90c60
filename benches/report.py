"""Prints every result that scripts/bench leaves, and rewrites the generated parts of docs/performance.md."""

import json
import os
import platform
import re
import statistics
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
RESULTS, PAGE = ROOT / "target/criterion", ROOT / "docs/performance.md"
US = "dlbridge"
CALL_TABLES = {
    "owned": "Rust, export of an owned array of rank 1 to 5",
    "managed": "Rust, to a managed tensor and back",
    "share": "Rust, other sharing",
    "rust-helper": "Rust, new tensors, views, images and checkpoints",
    "call": "Python, arguments and results",
    "helper": "Python, conversions, new tensors and checkpoints",
}
COPY_TABLES = {
    "vec": "Rust, copies to a `Vec`",
    "candle": "Rust, copies into Candle",
    "cast": "Rust, casts",
    "python-copy": "Python, copies",
    "python-cast": "Python, casts",
}


@dataclass
class Contest:
    table: str
    case: str
    nanoseconds: dict[str, float]
    layout: str = ""
    size: int = 0

    @classmethod
    def parse(cls, table: str, case: str, times: dict[str, float]) -> "Contest":
        set_up = times.pop("set-up", 0)
        name, layout, size = (table.split() + ["", "0"])[:3]
        return cls(name, case, {contender: time - set_up for contender, time in times.items()}, layout, int(size))

    @property
    def peers(self) -> dict[str, float]:
        return {contender: time for contender, time in self.nanoseconds.items() if contender != US}

    @property
    def speedup(self) -> float:
        return min(self.peers.values()) / self.nanoseconds[US]


def read() -> list[Contest]:
    groups: dict[str, dict[str, float]] = {}
    for path in sorted(RESULTS.glob("*/*/new/sample.json"), key=os.path.getmtime):
        names, sample = json.loads(path.with_name("benchmark.json").read_text()), json.loads(path.read_text())
        best = min(time / count for time, count in zip(sample["times"], sample["iters"], strict=True))
        groups.setdefault(names["group_id"], {})[names["function_id"]] = best
    rust = [Contest.parse(group.split("|")[0], group.split("|")[1], times) for group, times in groups.items()]
    return rust + [Contest.parse(*json.loads(line)) for line in (RESULTS / "python.jsonl").read_text().splitlines()]


def duration(nanoseconds: float) -> str:
    scale, unit = next(
        pair for pair in [(1e9, "s"), (1e6, "ms"), (1e3, "µs"), (1, "ns")] if nanoseconds >= pair[0] or pair[0] == 1
    )
    return f"{nanoseconds / scale:.{0 if nanoseconds / scale >= 100 else 1}f} {unit}"


def factor(ratio: float) -> str:
    return f"{ratio:,.{0 if ratio >= 20 else 2 if ratio < 2 else 1}f}x"


def markdown(heading: list[str], rows: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [heading, ["---"] * len(heading), *rows])


def table(contests: list[Contest]) -> str:
    def row(contest: Contest) -> list[str]:
        ours = contest.nanoseconds[US]
        peers = sorted(contest.peers.items(), key=lambda peer: peer[1])
        cells = [f"{name} {duration(time)} ({factor(time / ours)})" for name, time in peers]
        if peers and contest.speedup < 1:
            cells[0] = f"**{cells[0]}**"
        return [contest.case, duration(ours), ", ".join(cells) or "none can"]

    return markdown(["Case", US, "Peers, fastest first"], map(row, contests))


def scaling(contests: list[Contest]) -> str:
    def row(contest: Contest) -> list[str]:
        alone = contest.nanoseconds["alone"]
        others = (
            f"{name} {duration(time)} ({factor(time / alone)})"
            for name, time in contest.nanoseconds.items()
            if name != "alone"
        )
        return [contest.case, duration(alone), ", ".join(others)]

    return markdown(["Case", "Alone", "Under load"], map(row, contests))


def summary(contests: list[Contest]) -> str:
    def row(name: str, label: str) -> list[str]:
        # A path that shares where its peers copy wins by a factor that only depends on the size.
        raced = [contest for contest in contests if contest.table == name and contest.peers and contest.speedup < 200]
        worst, mean = min(raced, key=lambda c: c.speedup), statistics.geometric_mean(c.speedup for c in raced)
        wins = f"{sum(contest.speedup >= 1 for contest in raced)} of {len(raced)}"
        return [label, factor(mean), wins, f"{factor(worst.speedup)} ({worst.case})"]

    return markdown(
        ["Group", "Mean", "Faster in", "Worst"], (row(*item) for item in (CALL_TABLES | COPY_TABLES).items())
    )


def permuted() -> str:
    summaries = re.findall(
        r"^(\S.{10}\S?) +(\d+) +(\S+x) +(\S+x) +(\S+x) ", (RESULTS / "permute.txt").read_text(), re.M
    )
    rows = ([name.strip(), count, mean, worst, dense] for name, count, mean, dense, worst in summaries)
    return markdown(["Cases", "Count", "Mean", "Worst", "Our time over a dense copy's"], rows)


def chart(contests: list[Contest]) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": US})
    figure, axes = pyplot.subplots(figsize=(8, 4.5), layout="constrained")
    for (name, label), marker in zip(COPY_TABLES.items(), "os^Dv", strict=True):
        raced = [contest for contest in contests if contest.table == name and contest.peers]
        axes.scatter(
            [c.size for c in raced],
            [c.speedup for c in raced],
            s=22,
            marker=marker,
            alpha=0.75,
            label=label.replace("`", ""),
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", yscale="log", xlabel="Size of the source", ylabel="Speed over the fastest peer")
    axes.set_xticks(
        [64, 1 << 10, 1 << 15, 1 << 20, 1 << 25, 1 << 30], ["64 B", "1 KiB", "32 KiB", "1 MiB", "32 MiB", "1 GiB"]
    )
    axes.set_yticks([0.5, 1, 2, 5, 10, 20, 50], ["0.5x", "1x", "2x", "5x", "10x", "20x", "50x"])
    axes.minorticks_off()
    axes.legend(loc="upper left")
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


def machine() -> str:
    cpu = dict(re.findall(r"^(.+?)\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    rust = subprocess.run(["rustc", "-V"], capture_output=True, text=True, check=True).stdout.split()[1]
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "torch", "jax"))
    return (
        f"{os.cpu_count()} cores of {cpu['model name']} (family {cpu['cpu family']}), {' '.join(platform.libc_ver())}, "
        f"Rust {rust}, Python {platform.python_version()}, {packages}.\n"
    )


def main() -> None:
    contests = read()
    for name, label in (CALL_TABLES | COPY_TABLES).items():
        print(f"{label}\n\n{table([c for c in contests if c.table == name])}")
    parts = {
        "op": table([c for c in contests if c.table == "op"]),
        "managed": table([c for c in contests if c.table == "managed"]),
        "build": (RESULTS / "build_cost.md").read_text(),
        "scale": scaling([c for c in contests if c.table == "scale"]),
        "summary": summary(contests),
        "permuted": permuted(),
        "machine": machine(),
    }
    marked = re.compile(r"(<!-- (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(marked.sub(lambda match: f"{match[1]}{parts[match[2]]}\n{match[3]}", PAGE.read_text()))
    chart(contests)


if __name__ == "__main__":
    main()

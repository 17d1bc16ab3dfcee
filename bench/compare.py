"""Measures Ferrule beside its peers, in turns, and reports the median ratios.

scripts/bench starts this in a network namespace of its own.
"""

import argparse
import json
import re
import sys
from dataclasses import asdict, dataclass
from math import log2
from pathlib import Path
from statistics import median
from xml.sax.saxutils import escape

import measures
from rows import COSTS, Row, beside_soft_roce, rows


@dataclass(frozen=True)
class Result:
    path: str
    name: str
    unit: str
    ours: float
    peer_name: str
    peer: float
    ratio: float
    ratios: list[float]
    target: float | None
    met: bool | None
    # Those of a bare program, if the row has one.
    bare_ratios: list[float]


@dataclass(frozen=True)
class Turn:
    ours: float
    peer: float
    bare_ratio: float | None


def take_turn(row: Row) -> Turn:
    ours, peer = row.ours(), row.peer()
    if row.bare is None:
        return Turn(ours, peer, None)
    return Turn(ours, peer, row.bare() / (row.bare_peer() if row.bare_peer else peer))


def is_met(row: Row, ratios: list[float]) -> bool | None:
    if row.target is None:
        return None
    judged = ratios if row.is_strict else [median(ratios)]
    return max(judged) <= row.target if row.unit in COSTS else min(judged) >= row.target


def summarise(row: Row, turns: list[Turn]) -> Result:
    ratios = [turn.ours / turn.peer for turn in turns]
    return Result(
        path=row.path,
        name=row.name,
        unit=row.unit,
        ours=median(turn.ours for turn in turns),
        peer_name=row.peer_name,
        peer=median(turn.peer for turn in turns),
        ratio=median(ratios),
        ratios=ratios,
        target=row.target,
        met=is_met(row, ratios),
        bare_ratios=[turn.bare_ratio for turn in turns if turn.bare_ratio is not None],
    )


def figure(value: float) -> str:
    """Three digits, and no exponent."""
    return f"{float(f'{value:.3g}'):g}"


def with_range(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def table(results: list[Result]) -> str:
    lines = ["| Path | Measure | Ferrule | Peer | Ratio (range) | Target |", "|---" * 6 + "|"]
    for r in results:
        unit, bound = (COSTS[r.unit], "≤") if r.unit in COSTS else (r.unit, "≥")
        target = "" if r.target is None else f"{bound} {r.target:g}, {'met' if r.met else 'missed'}"
        if r.bare_ratios:
            target += f"; bare {with_range(r.bare_ratios)}"
        ours, peer = f"{figure(r.ours)} {unit}", f"{r.peer_name} {figure(r.peer)}"
        cells = r.path, r.name, ours, peer, with_range(r.ratios), target
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(results: list[Result]) -> str:
    """Bars on a logarithmic scale, on which to the right is faster, with a tick at each target."""
    middle, per_doubling, step, top = 640, 50, 18, 40
    height = top + step * len(results)

    def place(result: Result, ratio: float) -> float:
        doublings = -log2(ratio) if result.unit in COSTS else log2(ratio)
        return middle + per_doubling * max(-4, min(4, doublings))

    parts = [f'<rect width="880" height="{height}" fill="white"/>']
    for doublings in range(-4, 5):
        x: float = middle + per_doubling * doublings
        parts.append(f'<path d="M{x} {top - 4}V{height}" stroke="#ccc"/>')
        parts.append(f'<text x="{x}" y="{top - 8}" text-anchor="middle">{2.0**doublings:g}</text>')
    parts.append(f'<text x="{middle}" y="14" text-anchor="middle">times as fast as the peer</text>')
    for index, result in enumerate(results):
        y, x = top + step * index, place(result, result.ratio)
        colour = {True: "#2a7", False: "#d63", None: "#999"}[result.met]
        label = escape(f"{result.path}: {result.name} / {result.peer_name}")
        parts.append(f'<text x="4" y="{y + 11}">{label}</text>')
        parts.append(f'<path d="M{middle} {y + 7}H{x:.0f}" stroke="{colour}" stroke-width="12"/>')
        if result.target is not None:
            tick = f"M{place(result, result.target):.0f} {y - 1}v16"
            parts.append(f'<path d="{tick}" stroke="black" stroke-width="2"/>')
    size = f'width="880" height="{height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns for each row (default: 5)")
    parser.add_argument("--only", default="", metavar="REGEX", help="rows, as in 'udp.*lat'")
    parser.add_argument("--soft-roce", action="store_true", help="compare with rxe in a guest")
    parser.add_argument("--build", type=Path, default=Path("build"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    tools, folder = measures.Tools(build / "bin/ferrule", build / "bench"), build / "bench"

    failures = 0
    with measures.veth() as veth:
        known = beside_soft_roce(tools, veth) if arguments.soft_roce else rows(tools, veth)
        chosen = [r for r in known if re.search(arguments.only, f"{r.path} {r.name}")]
        turns: list[list[Turn]] = [[] for _ in chosen]
        for number in range(arguments.rounds):
            print(f"round {number + 1} of {arguments.rounds}", file=sys.stderr)
            for row, measured in zip(chosen, turns, strict=True):
                try:
                    measured.append(take_turn(row))
                except measures.Failed as failure:
                    failures += 1
                    print(f"{row.path} {row.name}: {failure}", file=sys.stderr)
    results = [summarise(*both) for both in zip(chosen, turns, strict=True) if both[1]]
    costs = {} if arguments.soft_roce or arguments.only else tools.fixed_costs()

    print(table(results), end="\n\n")
    print(*(f"{name}: {value}" for name, value in costs.items()), sep="\n")
    report = {"rows": [asdict(result) for result in results], "costs": costs}
    (folder / "results.json").write_text(json.dumps(report, indent=1))
    (folder / "results.svg").write_text(plot(results))
    print(f"\nAlso in {folder}/results.json and results.svg.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

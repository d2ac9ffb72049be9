"""Regenerate results/: each study's tables as CSV, and its figures from those tables.

    python studies/run.py [STUDY ...] [--quick] [--redraw] [--out DIR]

A study is a module with `compute_tables(is_quick)` and `plot_figures(read_table)`, which both return dicts by name.
"""

import argparse
import importlib
import time
from pathlib import Path

import pandas as pd
from plotting import create_style_context

STUDIES = (
    "verdicts",
    "lower_bounds",
    "exponents",
    "near_determinism",
    "pendulum",
    "liu",
    "intervals",
    "predictions",
    "population",
    "soundness",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"by default all of: {', '.join(STUDIES)}")
    parser.add_argument("--quick", action="store_true", help="run a few small cases of each study; requires --out")
    parser.add_argument("--redraw", action="store_true", help="draw the figures from the saved tables")
    parser.add_argument("--out", type=Path, help="the output directory; by default results/")
    args = parser.parse_args()
    if unknown := set(args.studies) - set(STUDIES):
        parser.error(f"unknown study {min(unknown)!r}; choose from {', '.join(STUDIES)}")
    if args.quick and args.out is None:
        parser.error("--quick requires --out, so that the full results in results/ are not overwritten")
    output_directory = args.out or Path(__file__).parents[1] / "results"
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in args.studies or STUDIES:
        study = importlib.import_module(name)
        start = time.perf_counter()
        for table_name, table in ({} if args.redraw else study.compute_tables(args.quick)).items():
            table.to_csv(output_directory / f"{table_name}.csv", index=False, float_format="%.6g", lineterminator="\n")
        with create_style_context():
            figures = study.plot_figures(lambda table: pd.read_csv(output_directory / f"{table}.csv"))
            for figure_name, figure in figures.items():
                figure.savefig(output_directory / f"{figure_name}.png", dpi=110)
        print(f"{name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()

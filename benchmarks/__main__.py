"""Prints the tables of docs/performance.md. Run it on a machine that is otherwise idle."""

import argparse
import importlib
import os
from pathlib import Path

from . import chart, models, speed

# The sections after the first are modules with a `report`.
SECTIONS = ("speed", "scaling", "costs", "neon", "serving", "rack", "fleet")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, len(os.sched_getaffinity(0))}))
    parser.add_argument("--target", default="host", help="the profile to build for")
    parser.add_argument("--chart", type=Path, help="draw the speeds into this picture")
    options = parser.parse_args()

    if "speed" in options.only:
        results = speed.measure(options.models, options.threads, options.target)
        if options.chart:
            chart.draw(results, options.chart)
        for threads, by_model in results.items():
            print(f"\nMilliseconds, threads: {threads}\n\n{speed.table(by_model)}", flush=True)
    for name in options.only:
        if name != "speed":
            print(f"\n{importlib.import_module(f'.{name}', __package__).report()}", flush=True)


main()

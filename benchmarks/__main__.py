"""`daliclip benchmark`, with a folder for its results."""

import sys

from launch.cli import run

if __name__ == "__main__":
    raise SystemExit(run(["benchmark", "--output", "runs/benchmarks", *sys.argv[1:]]))

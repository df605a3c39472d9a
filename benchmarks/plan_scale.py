"""Planning at growing sizes, and refusing past them: python -m benchmarks.plan_scale"""

import tempfile

from benchmarks.report_scale import run

PLAN = """
import sys
from fsray import InputError
from fsray.cli.study_files import load_study

# 1,000 cells for each seed, with the 4 norms and 5 methods that the study has.
grid = {"target": ["digits", "glyphs_faded"], "ways": range(2, 7), "shots": range(1, 6)}
grid["source"] = "glyphs_printed"  # the demo leaves out some arms of its own source
seeds, out, verb = sys.argv[1:]
try:
    load_study("ablation_affines").plan(set=grid | {"seed": range(int(seeds))}, out=out)
except InputError as error:
    assert verb == "Refusing", error
else:
    assert verb == "Planning"
"""


def main() -> None:
    print("| Work | Seconds | CPU seconds | Peak memory, GB |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as out:
        for seeds in (2, 20, 200, 10_000):
            verb = "Planning" if seeds <= 200 else "Refusing"
            run(f"{verb} {1000 * seeds:,} cells", "-c", PLAN, seeds, out, verb)


if __name__ == "__main__":
    main()

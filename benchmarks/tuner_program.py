"""Records a Flax model with local and global layers and packed documents, tunes it, and runs it again.

    python -m benchmarks.tuner_program --jobs 14    # on an attached H100

The model is one script, run three times with no edit. Like a framework, it always passes its own 512s.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.reporting import write_json
from tuner.run.runners import versions


def run(module: str, *flags: str, **environment: str) -> str:
    command = [sys.executable, "-m", module, *flags]
    return subprocess.run(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def train(**environment: str) -> Any:
    *printed, figures = run("benchmarks.tuner_program_model", **environment).splitlines()
    print(*printed, figures, sep="\n", flush=True)
    return json.loads(figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results", metavar="FOLDER")
    options, tuning_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        calls, tuned = f"{folder}/calls.json", f"{folder}/tuned.json"
        runs = {"as written": train(), "recording": train(SPLASH_ATTN_RECORD=calls)}
        report = run(
            "tuner", "--calls", calls, "--out", tuned, "--storage", ":memory:", "--quiet", *tuning_flags
        )
        print(report, flush=True)
        runs["tuned"] = train(SPLASH_ATTN_TUNED=tuned)
    record = {"versions": versions(), "runs": runs, "report": report.splitlines()}
    write_json(options.results / "tuner_program_h100.json", record)


if __name__ == "__main__":
    main()

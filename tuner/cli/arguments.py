"""The command line's flags. Their values are checked where Python callers' are."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from tuner.support.errors import TunerError

_ABOUT = {
    "tune": """Finds the fastest attention block sizes within an HBM budget.

  splash-tune --chip v6e --batch 2 --seq 8k --q-heads 32 --kv-heads 8 --head-dim 128 \\
      --mask causal --hbm-budget 2GiB --out tuned.json

  SPLASH_ATTN_RECORD=calls.json python train.py
  splash-tune --calls calls.json --out tuned.json
  SPLASH_ATTN_TUNED=tuned.json python train.py

other commands:
  splash-tune check      proves the kernels on the attached TPU or GPU
  splash-tune relayout   what each q, k and v layout costs in copies
  splash-tune defaults   makes the package's tables of defaults""",
    "check": """Runs every kernel and feature on the attached TPU or GPU against plain attention, and then
times them beside the platform's own. It sends nothing anywhere.

  splash-tune check --quick

Exits with 0 if all passed, 1 if any case was wrong, raised, crashed or hung, and 3 if it did not finish.""",
    "relayout": """Shows the copies and the time that each of the 8 q, k and v layouts costs.

  splash-tune relayout --chip v5e --batch 2 --seq 4k --q-heads 8 --kv-heads 2 --head-dim 64 \\
      --mask causal --producer rope --out layouts.json""",
    "defaults": """Makes the tables of default block sizes. It resumes, and keeps the other entries.

  splash-tune defaults --chip v5e v6e --workloads llama-causal""",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TunerError(f"{message}; see {self.prog} --help.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """A flag that is not given is absent, so that the Python function's default holds."""
    command, rest = (argv[0], argv[1:]) if argv and argv[0] in _ABOUT else ("tune", argv)
    parser = _Parser(
        prog="splash-tune" if command == "tune" else f"splash-tune {command}",
        description=_ABOUT[command],
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        usage="%(prog)s [options]",
    )
    parser.set_defaults(command=command)
    adders = {"tune": _add_tune, "check": _add_check, "relayout": _add_relayout, "defaults": _add_defaults}
    adders[command](parser)
    return parser.parse_args([_with_hyphens(word) for word in rest])


def _add_tune(parser: argparse.ArgumentParser) -> None:
    _add_program(parser)
    whole = parser.add_argument_group("a whole program", "In place of a workload.")
    whole.add_argument("--calls", metavar="FILE", help="from SPLASH_ATTN_RECORD=FILE python train.py")
    add = parser.add_argument_group("search").add_argument
    add(
        "--method",
        metavar="HOW",
        help="measured, estimated (needs libtpu) or modelled. Default: follows --chip",
    )
    add("--hbm-budget", nargs="+", metavar="SIZE", help="for one chip's step, such as 2GiB or 1.5 GB")
    _add_search(add, "40, and 20 for each further call")
    add = parser.add_argument_group("output").add_argument
    add("--out", metavar="FILE", help="the result as JSON, for SPLASH_ATTN_TUNED or BlockSizes.load")
    add("--report", metavar="FILE", nargs="?", const="report.html", help="an HTML page with plots")
    add("--quiet", action="store_true", help="no progress bar")


def _add_check(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--quick", action="store_true", help="five cases and one timed workload")
    add("--cases", nargs="+", metavar="NAME", help="only these, and no timings")
    add("--list", action="store_true", help="print the cases' names")
    add("--interpret", action="store_true", help="on the CPU, with shorter sequences and no timings")
    add("--chip", help="whose kernels to interpret: a TPU (default: v6e) or a GPU, such as h100 or l4")
    add("--repeats", metavar="N", help="runs of each case, to expose a race (default: 20; interpreted, 2)")
    add("--jobs", metavar="N", help="worker processes (default: a core each up to 16; on a TPU, 1)")
    add("--timeout", metavar="TIME", help="start nothing after this long (default: 8m)")
    add("--case-timeout", metavar="TIME", help="after which a case counts as hung (default: 2m)")
    add("--out", metavar="FILE", help="everything as JSON (default: splash-check.json)")
    add("--report", metavar="FILE", help="the Markdown that is printed (default: splash-check.md)")
    add("--quiet", action="store_true", help="no progress bar")


def _add_relayout(parser: argparse.ArgumentParser) -> None:
    _add_program(parser)
    add = parser.add_argument_group("experiment").add_argument
    add("--block-sizes", metavar="FILE", help="a search's result, to use in place of the default sizes")
    _add_workers(add)
    add("--out", metavar="FILE", help="a JSON list with one object for each combination")
    add("--quiet", action="store_true", help="no progress bar")


def _add_defaults(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--chip",
        nargs="+",
        help="default: every TPU. A GPU must be attached, and its table overrides its rule",
    )
    add("--workloads", nargs="+", metavar="NAME", help="default: the whole benchmark suite")
    add("--method", metavar="HOW", help="modelled changes an entry only for a gain above the model's error")
    add("--out", metavar="FOLDER", help="default: the installed package's own tables")
    add("--afresh", action="store_true", help="tune again the entries that already have as many trials")
    _add_search(add, "40 for each entry")


def _add_program(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("target").add_argument
    add("--chip", help="v4, v5e, v5p, v6e or 7x, tuned offline. Default: measure the attached device")
    add("--kernel", help="whose splash kernel to tune: splash_attn (default), jax or tokamax")
    add(
        "--producer",
        help="the code around attention: none (default), transpose, projection, rope or qk-norm-rope",
    )
    add("--forward-only", action="store_true", help="leave out the backward pass")
    add = parser.add_argument_group("workload", "Counts may be written as 8k, where k is 1,024.").add_argument
    add(
        "--model-config",
        metavar="MODEL",
        help="a Hugging Face config.json, its folder, or a hub name such as Qwen/Qwen3-8B: tunes each kind "
        "of layer. Other flags override it",
    )
    add("--batch", metavar="N", help="default: 1")
    add("--seq", metavar="N", help="the length")
    add("--kv-seq", metavar="N", help="the keys' length. Fewer queries stand last, as in decoding")
    add("--q-heads", metavar="N")
    add("--kv-heads", metavar="N", help="default: as many as --q-heads")
    add("--head-dim", metavar="N")
    add("--head-dim-v", metavar="N", help="default: --head-dim")
    add("--dtype", help="bfloat16 (default), float16, float32 or, with --forward-only, an 8-bit one")
    add(
        "--mask",
        help="full, causal (default), window, chunked, packed or centred. window:1k is short for --window 1k",
    )
    add("--window", metavar="N", help="the keys that a query sees, its own included")
    add("--chunk", metavar="N", help="the length of the runs that attention stays within")
    add("--documents", nargs="+", metavar="N", help="lengths packed into each row, repeated until it is full")
    add("--soft-cap", type=float, metavar="X", help="the cap on the logits")
    add = parser.add_argument_group("sharding", "The shape that each chip runs is tuned.").add_argument
    add("--batch-shards", metavar="N")
    add("--head-shards", metavar="N")
    add("--seq-shards", metavar="N")
    add("--seq-strategy", metavar="HOW", help="ring (default) or all-gather")


def _add_search(add: Any, default_trials: str) -> None:
    add(
        "--trials",
        metavar="N",
        help=f"compiles to search with, earlier runs' included (default: {default_trials})",
    )
    add("--timeout", metavar="TIME", help="start no trial after this long, such as 90 or 10m")
    add("--seed", type=int, metavar="N")
    add("--storage", metavar="URL", help="an Optuna URL, a file or :memory: (default: a file in ~/.cache)")
    _add_workers(add)


def _add_workers(add: Any) -> None:
    add(
        "--jobs", metavar="N", help="worker processes (default: offline, a core each up to 8; on a device, 1)"
    )
    add("--trial-timeout", metavar="TIME", help="after which a trial counts as hung (default: 5m)")


def _with_hyphens(word: str) -> str:
    return re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)

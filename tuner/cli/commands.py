"""What each command does with its flags."""

from __future__ import annotations

import argparse
import dataclasses
import math
import re
from typing import Any

import jax

from splash_attn.core.backend import TPU_CHIPS
from splash_attn.core.block_sizes import FORMAT_VERSION, RESULT_REMEDY, BlockSizes
from splash_attn.support import json_files
from tuner.api import layouts, program, result_file, tables, tasks, tuning
from tuner.api.result import ProgramResult
from tuner.libraries import LIBRARIES
from tuner.libraries.tokamax_sizes import TokamaxSizes
from tuner.report import page, summary
from tuner.run.runners import TRIAL_TIMEOUT_S, open_compiling_runner, open_runner
from tuner.search.stages import Limits
from tuner.search.storage import file_of, open_storage
from tuner.support import files
from tuner.support.chips import chip_name
from tuner.support.errors import TunerError
from tuner.support.units import choice, parse_count, parse_seconds, split_words
from tuner.workload.description import MASK_PARAMETERS, MASKS, Workload


def tune(options: argparse.Namespace) -> None:
    flags, given, outputs = _split(options)
    if "hbm_budget" in flags:
        flags["hbm_budget"] = " ".join(flags["hbm_budget"])
    result = _tune_calls(flags, given) if "calls" in flags else tuning.tune(_workload(given), **flags)
    try:
        if "out" in outputs:
            result.save(outputs["out"])
        if "report" in outputs:
            page.FILE.write(outputs["report"], page.render(result))
    finally:
        print(summary.of_search(result))


def relayout(options: argparse.Namespace) -> None:
    flags, given, outputs = _split(options)
    workload = _workload(given)
    if "block_sizes" in flags:
        try:
            flags["block_sizes"] = _sizes_in(flags["block_sizes"], flags.get("kernel"))
        except ValueError as error:
            raise TunerError(str(error)) from None
    costs = layouts.relayout(workload, **flags)
    try:
        if "out" in outputs:
            layouts.FILE.write(outputs["out"], json_files.dumps([cost.to_dict() for cost in costs]))
    finally:
        print(summary.describe(workload), summary.of_layouts(costs), sep="\n\n")


def defaults(options: argparse.Namespace) -> None:
    flag = vars(options).get
    chips = [chip_name(name) for name in ",".join(flag("chip", TPU_CHIPS)).split(",") if name.strip()]
    asked = split_words(flag("workloads", []))
    for known in map(tables.workloads_for, chips):
        if unknown := [name for name in asked if name not in known]:
            raise TunerError(f"workload {unknown[0]!r} is unknown; choose from {', '.join(known)}.")
    timeout_s = parse_seconds("timeout", options.timeout) if "timeout" in options else math.inf
    limits = Limits(
        parse_count("trials", flag("trials", tasks.TRIALS), least=0),
        timeout_s=timeout_s,
        seed=flag("seed", 0),
    )
    paths = {chip: json_files.expanded(flag("out", tables.SHIPPED)) / f"{chip}.json" for chip in chips}
    for path in paths.values():
        files.refuse_same({"out": path, "storage": file_of(flag("storage"))})
        tables.FILE.check("--out", path)
        tables.entries_in(path)
    storage = open_storage(flag("storage"))
    for chip, path in paths.items():
        workers = flag("jobs"), flag("trial_timeout", TRIAL_TIMEOUT_S)
        with (
            open_runner(chip, *workers, options.method)
            if "method" in options
            else open_compiling_runner("making a table of defaults", chip, *workers)
        ) as runner:
            names = asked or list(tables.workloads_for(chip))
            wanted = names if flag("afresh") else tables.unfinished(path, names, limits.trials)
            tables.make_table(runner, wanted, limits, storage, path)


def _sizes_in(path: str, kernel: str | None) -> BlockSizes:
    """A result for tokamax holds more fields than `BlockSizes.load` reads."""
    sizes = BlockSizes.load(path)
    config = json_files.read(path, FORMAT_VERSION, RESULT_REMEDY).get("splash_config")
    if not config or choice("kernel", kernel or LIBRARIES[0], LIBRARIES) != "tokamax":
        return sizes
    with json_files.naming_damage(path, RESULT_REMEDY):
        return TokamaxSizes.from_dict(config)


def _split(options: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
    """The keywords of the Python function, those of the workload, and the files to write."""
    flags = dict(vars(options))
    kinds = {
        "out": layouts.FILE if flags.pop("command") == "relayout" else result_file.FILE,
        "report": page.FILE,
    }
    flags["progress"] = not flags.pop("quiet", False)
    outputs: dict[str, str] = {name: flags.pop(name) for name in kinds if name in flags}
    for name, path in outputs.items():
        kinds[name].check(f"--{name}", path)
    files.refuse_same(outputs | {"storage": file_of(flags.get("storage"))})
    described = ("model_config", *(field.name for field in dataclasses.fields(Workload)))
    return flags, {name: flags.pop(name) for name in described if name in flags}, outputs


def _tune_calls(flags: dict[str, Any], given: dict[str, Any]) -> ProgramResult:
    if extra := [*given, *(name for name in ("kernel", "producer", "forward_only") if name in flags)]:
        raise TunerError(f"--calls says what to tune; leave --{extra[0].replace('_', '-')} out.")
    # Some masks' tiles are counted here. The device is the workers'.
    jax.config.update("jax_platforms", "cpu")
    return program.tune_calls(**flags)


def _workload(given: dict[str, Any]) -> Workload:
    config = given.pop("model_config", None)
    if "documents" in given:
        given["documents"] = " ".join(given["documents"])
    if "mask" in given:
        name, *size = re.split("[:=]", given["mask"], maxsplit=1)
        given["mask"] = choice("mask", name, MASKS)
        parameter = MASK_PARAMETERS.get(given["mask"])
        if size and parameter is None:
            raise TunerError(f"the {given['mask']} mask takes no size; write --mask {given['mask']}.")
        if size and parameter:
            if parameter in given:
                raise TunerError(
                    f"--mask {name}:{size[0]} and --{parameter} both give a size; leave one out."
                )
            given[parameter] = size[0]
    if config is not None:
        return Workload.from_model_config(config, **given)
    if missing := [name for name in ("seq", "q_heads", "head_dim") if name not in given]:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in missing)
        raise TunerError(f"the workload needs {flags}, or --model-config or --calls; see --help.")
    return Workload(**given)

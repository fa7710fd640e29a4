"""No command loses a file of the user's, and a damaged file gets one line that names it."""

import concurrent.futures
import json
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import splash_attn
import tuner
from splash_attn.support import json_files
from tuner.api import layouts, tables
from tuner.check import report, results
from tuner.cli import main
from tuner.search.stages import Limits
from tuner.search.storage import IN_MEMORY, open_storage

SHAPE = "--seq 256 --q-heads 2 --head-dim 128"
MODELLED = "--chip v6e --method modelled --trials 1 --quiet"
STORED = Path(__file__).parents[1] / "search" / "stored"
RECORDING, RESULT = ((STORED / name).read_text() for name in ("calls-1.json", "result-1.json"))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def tune(flags):
    return main(f"{SHAPE} {MODELLED} {flags}".split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out a.db --storage sqlite:///a.db", "--out and --storage must name different files"),
        ("--report ./a.db --storage sqlite+pysqlite:///a.db?timeout=5", "--report and --storage"),
        ("--out ~/a.db --storage a.db", "different files"),
        ("--out link --storage a.db", "different files"),
        ("--out cache/splash-attn/studies.db", "--out and --storage"),
        ("--out config.json --model-config .", "--out config.json exists"),
        ("--out config.json/tuned.json", "cannot be written"),
        ("--out newdir/", "is a folder"),
        ("--report newdir/.", "is a folder"),
        ("--method modelled --storage newdir/", "is a folder"),
    ],
)
def test_it_is_refused_before_the_search(flags, message, capsys):
    Path("config.json").write_text("{}")
    Path("link").symlink_to("a.db")
    assert main(f"{flags} --chip v6e {SHAPE}".split()) == 2
    assert message in capsys.readouterr().err and sorted(os.listdir()) == ["config.json", "link"]


@pytest.mark.parametrize("content", ["import jax\n", "[1]", '{"chip": 1}', RECORDING], ids=range(4))
@pytest.mark.parametrize(
    "command",
    [
        f"{SHAPE} --out v6e.json",
        f"{SHAPE} --report v6e.json",
        f"relayout {SHAPE} --out v6e.json",
        "check --out v6e.json",
        "check --report v6e.json",
        "defaults --out .",
    ],
)
def test_no_command_writes_over_another_kind_of_file(command, content, capsys):
    Path("v6e.json").write_text(content)
    assert main(command.split()) == 2 and "v6e.json exists, and is not" in capsys.readouterr().err
    assert Path("v6e.json").read_text() == content and os.listdir() == ["v6e.json"]


def test_nor_does_saving_from_python():
    open_storage("studies.db")
    result = tuner.tune(
        tuner.Workload(seq=256, q_heads=1, head_dim=128), chip="v6e", method="model", trials=1
    )
    for path, message in (("studies.db", "is not a tuning result"), ("newdir/", "is a folder")):
        with pytest.raises(tuner.TunerError, match=message):
            result.save(path)


def test_a_file_keeps_its_earlier_results_its_mode_and_its_link():
    Path("kept.json").write_text(RESULT)
    Path("kept.json").chmod(0o600)
    Path("tuned.json").symlink_to("kept.json")
    for flags in ("", "--chip v5e", "--batch 2", ""):
        assert tune(f"--out tuned.json {flags}") == 0
    saved = json.loads(Path("kept.json").read_text())
    assert len(saved["earlier"]) == 3 and saved["earlier"][-1] == json.loads(RESULT)
    assert Path("tuned.json").is_symlink() and Path("kept.json").stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir()) == ["kept.json", "tuned.json"]

    def attend(x):
        return splash_attn.dot_product_attention(x, x, x, is_causal=True)

    with splash_attn.use_tuned("tuned.json"):
        for batch, chip in ((1, "v6e"), (1, "v5e"), (2, "v6e")):
            x = jax.ShapeDtypeStruct((batch, 256, 2, 128), jnp.bfloat16)
            assert splash_attn.explain(attend, x, chip=chip)[0].source == "tuned"


def test_an_earlier_report_is_kept_unless_it_is_the_same(capsys):
    assert tune("--report") == tune("--report") == 0 and os.listdir() == ["report.html"]
    first = Path("report.html").read_text()
    assert tune("--report --batch 2") == 0 and "kept as report.1.html" in capsys.readouterr().err
    assert Path("report.1.html").read_text() == first != Path("report.html").read_text()


def test_each_kind_of_output_is_known_again():
    findings = results.Findings("v6e", "TPU v6e", 1, False, "full", 1, {})
    cost = layouts.LayoutCost(splash_attn.BlockSizes(128, 128), 1, 1, 0, (), "measured", None)
    assert results.FILE.recognises(json_files.dumps(findings.to_dict()).encode())
    assert report.FILE.recognises(report.markdown(findings).encode())
    assert layouts.FILE.recognises(json_files.dumps([cost.to_dict()]).encode())
    assert tables.FILE.recognises((tables.SHIPPED / "v6e.json").read_bytes())


def test_a_table_keeps_the_entries_that_another_command_adds_meanwhile(pretend):
    shipped, path = (tables.SHIPPED / "v6e.json").read_text(), Path("v6e.json")

    def interfere(job):
        path.write_text(shipped)

    with pretend(interfere=interfere) as runner:
        tables.make_table(runner, ["dit-full"], Limits(2), open_storage(IN_MEMORY), path)
    assert (
        tables.entries_in(path).keys() == tables.workloads_for("v6e").keys() and path.read_text() != shipped
    )


def test_writers_take_turns():
    def add(_):
        json_files.update("count", lambda old: str(int(old or 0) + 1))

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(add, range(64)))
    assert Path("count").read_text() == "64" and os.listdir() == ["count"]


@pytest.mark.parametrize("name", ["what?.db", "a%20b/x.db", "~nobody at all/{0} #é@:.db", "file:x/y://z"])
def test_a_storage_is_the_file_that_was_named(name):
    open_storage(name)
    assert [path for path in Path().rglob("*") if path.is_file()] == [Path(name)]


def changed(text, key, value):
    return re.sub(rf'"{key}": [^,}}]*', lambda _: f'"{key}": {value}', text, count=1)


DAMAGED = {
    "deep": lambda text: "[" * 200_000,
    "version": lambda text: changed(text, "format_version", json.dumps("\x1b[2J" * 10**5)),
    "infinite": lambda text: changed(changed(text, "forward_passes", "Infinity"), "seq", "Infinity"),
    "huge": lambda text: changed(changed(text, "q_len", 10**12), "seq", "1e999"),
    "escape": lambda text: changed(text, "dtype", json.dumps("\x1b[2J")),
    "long": lambda text: changed(
        changed(text, "implementation", f'"{"x" * 10**6}"'), "chip", f'"{"x" * 10**6}"'
    ),
    "nested": lambda text: changed(text, "dtype", "[" * 900 + "]" * 900),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_damage_gets_one_short_line(damage, capsys):
    Path("calls.json").write_text(DAMAGED[damage](RECORDING))
    assert main(f"--calls calls.json {MODELLED}".split()) == 2
    lines = [capsys.readouterr().err.removesuffix("\n")]
    Path("calls.json").write_text(DAMAGED[damage](RESULT))
    with pytest.raises(ValueError, match="calls") as raised:
        splash_attn.use_tuned("calls.json")
    for line in (*lines, str(raised.value)):
        assert "calls.json" in line and line.isprintable() and len(line) < 300

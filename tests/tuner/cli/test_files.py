"""No command overwrites what it reads, or takes a folder for a file."""

import os

import pytest

from tuner import TunerError
from tuner.cli import main
from tuner.search.storage import open_storage
from tuner.support import files

FLAGS = "--chip v6e --seq 256 --q-heads 2 --head-dim 128"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out a.db --storage sqlite:///a.db", "--out and --storage must name different files"),
        ("--report ./a.db --storage sqlite+pysqlite:///a.db?timeout=5", "--report and --storage"),
        ("--out ~/a.db --storage a.db", "different files"),
        ("--out link --storage a.db", "different files"),
        ("--out cache/splash-attn/studies.db", "--out and --storage"),
        ("--out config.json --model-config .", "--out and --model-config"),
        ("relayout --out config.json --block-sizes config.json", "--out and --block-sizes"),
        ("--out newdir/", "is a folder"),
        ("--report newdir/.", "is a folder"),
        ("--method modelled --storage newdir/", "is a folder"),
    ],
)
def test_it_is_refused_before_the_search(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "link").symlink_to("a.db")
    assert main(f"{flags} {FLAGS}".split()) == 2
    assert message in capsys.readouterr().err and sorted(os.listdir()) == ["config.json", "link"]


def test_python_callers_cannot_overwrite_a_study_either(tmp_path):
    open_storage(tmp_path / "studies.db")
    with pytest.raises(TunerError, match="is a database"):
        files.write_json(tmp_path / "studies.db", {})
    with pytest.raises(TunerError, match="is a folder"):
        files.write_json(f"{tmp_path}/newdir/", {})

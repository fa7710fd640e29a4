"""The package as a user gets it: built, installed and run away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CALL = """
import sys, numpy, splash_attn
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized() and not {"optuna", "flax", "tuner"} & set(sys.modules)
x = numpy.ones((1, 8, 1, 8), "float32")
print(splash_attn.__file__, splash_attn.dot_product_attention(x, x, x).sum())
"""


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_both_packages_whole_and_nothing_else(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    files = [path for package in ("splash_attn", "tuner") for path in (ROOT / package).rglob("*.*")]
    sources = {path.relative_to(ROOT).as_posix() for path in files if "__pycache__" not in path.parts}
    assert {name for name in names if ".dist-info/" not in name} == sources
    assert any(name.endswith("licenses/LICENSE") for name in names)


def test_the_unpacked_wheel_runs_and_importing_it_touches_no_device(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    location, total = run(sys.executable, "-c", CALL, cwd=tmp_path).rsplit(maxsplit=1)
    assert Path(location).is_relative_to(tmp_path) and float(total) == 64


@pytest.mark.slow
def test_installs_from_a_wheel_and_from_a_git_url_into_a_fresh_environment(wheel, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    tools = tmp_path / "venv" / "bin"
    tune = ["--chip", "v5e", "--seq", "256", "--q-heads", "1", "--head-dim", "128", "--forward-only"]
    for number, source in enumerate((wheel, f"git+{ROOT.as_uri()}")):
        run(tools / "pip", "install", "--no-compile", source, cwd=tmp_path)
        assert "site-packages" in run(tools / "python", "-c", CALL, cwd=tmp_path)
        options = ["--trials", "1", "--jobs", "1", "--out", f"{number}.json"]
        run(tools / "splash-tune", *tune, *options, cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path / str(number)))
        assert (tmp_path / f"{number}.json").is_file()
        run(tools / "pip", "uninstall", "--yes", "splash-attn", cwd=tmp_path)

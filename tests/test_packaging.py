"""The package as a user gets it: built, installed and run away from the checkout."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import splash_attn

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
CALL = """
import sys, jax, numpy, splash_attn
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert not {"optuna", "flax", "tuner", "huggingface_hub"} & set(sys.modules)
x = numpy.ones((1, 8, 1, 8), "float32")
traces = []
step = jax.jit(lambda x: traces.append(x) or splash_attn.dot_product_attention(x, x, x).sum())
step(x)
import splash_attn.backends.tpu  # As the first step on a TPU does.
print(splash_attn.__file__, step(x))
assert len(traces) == 1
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


def test_the_wheel_the_package_and_the_changelog_name_one_version(wheel):
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.MULTILINE)[1]
    assert wheel.name.split("-")[1] == splash_attn.__version__ == newest


def test_the_plain_install_needs_no_compiler():
    assert [text for text in PROJECT["dependencies"] if Requirement(text).extras or "libtpu" in text] == []


def test_every_requirement_has_a_floor_and_its_known_good_version_meets_it():
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    known_good = dict(line.split("==") for line in lines if line and not line.startswith("#"))
    for group, texts in {"plain": PROJECT["dependencies"], **PROJECT["optional-dependencies"]}.items():
        for requirement in map(Requirement, texts):
            if requirement.name != PROJECT["name"]:
                assert [bound.operator for bound in requirement.specifier] == [">="], requirement
                # JAX pins libtpu, and no make target installs the benchmarks' peers.
                assert group in ("tpu", "benchmarks") or known_good[requirement.name] in requirement.specifier


def readme_tune_command():
    text = (ROOT / "README.md").read_text(encoding="utf-8").replace("\\\n", "")
    return shlex.split(re.search(r"^splash-tune --chip .*", text, re.MULTILINE)[0], comments=True)


@pytest.mark.slow
def test_installs_from_a_wheel_and_from_a_git_url_into_a_fresh_environment(wheel, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    tools = tmp_path / "venv" / "bin"
    program, *arguments = readme_tune_command()
    result = tmp_path / arguments[arguments.index("--out") + 1]
    for number, source in enumerate((wheel, f"git+{ROOT.as_uri()}")):
        run(tools / "pip", "install", "--no-compile", source, cwd=tmp_path)
        assert "site-packages" in run(tools / "python", "-c", CALL, cwd=tmp_path)
        run(tools / program, *arguments, cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path / str(number)))
        assert json.loads(result.read_bytes())["method"] == "modelled"
        result.unlink()
        run(tools / "pip", "uninstall", "--yes", "splash-attn", cwd=tmp_path)

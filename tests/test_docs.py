"""Holds the manual to the code: its samples run, and its commands, names, paths and links exist.

A sample under the line `<!-- needs libtpu -->` runs only where libtpu is installed. A shell sample under any
other `<!-- needs ... -->` is checked but not run.
"""

import ast
import contextlib
import inspect
import os
import re
import shlex
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import jax
import pytest

import splash_attn
import tuner
from tuner.cli import arguments

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
API = ROOT / "docs" / "api.md"
SAMPLE = re.compile(
    r"^(<!-- needs (?P<needs>[^\n]*) -->\n+)?```(?P<language>\w+)\n(?P<code>.*?)^```", re.S | re.M
)
# CI runs the make targets, test_packaging.py installs, and a benchmark rewrites the recorded results.
RUN_ELSEWHERE = re.compile(r"make |pip |python -m benchmarks")

on_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(page):
    return page.read_text(encoding="utf-8")


def samples(page, language):
    return [sample for sample in SAMPLE.finditer(text_of(page)) if sample["language"] == language]


def without_code_blocks(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.S)


def code_spans(page):
    return re.findall(r"`([^`]+)`", without_code_blocks(page))


def commands(sample):
    return sample["code"].replace("\\\n", "").splitlines()


def commands_to_run(sample):
    return [command for command in commands(sample) if not RUN_ELSEWHERE.match(command)]


def runs(language, has_work=bool):
    """Each page without libtpu and, if some of its samples need that, with it."""
    for page in PAGES:
        needs = {sample["needs"] for sample in samples(page, language) if has_work(sample)}
        if None in needs:
            yield pytest.param(page, {None}, id=page.name)
        if "libtpu" in needs:
            marks = pytest.mark.libtpu, pytest.mark.slow
            yield pytest.param(page, {None, "libtpu"}, id=f"{page.name}-libtpu", marks=marks)


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("the samples are written for eight CPU devices")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(("page", "available"), list(runs("python")))
def test_python_samples_run(page, available, empty_folder, monkeypatch):
    script, text = types.ModuleType("__main__"), text_of(page)
    monkeypatch.setitem(sys.modules, script.__name__, script)
    for sample in samples(page, "python"):
        assert sample["needs"] in (None, "libtpu")
        if sample["needs"] in available:
            at_its_own_line = "\n" * text.count("\n", 0, sample.start("code")) + sample["code"]
            exec(compile(at_its_own_line, page, "exec"), vars(script))


@pytest.mark.slow
@pytest.mark.parametrize(("page", "available"), list(runs("sh", commands_to_run)))
def test_shell_samples_run(page, available, empty_folder):
    """The README's own sample stands in for the reader's `train.py`."""
    (empty_folder / "train.py").write_text(samples(ROOT / "README.md", "python")[0]["code"], encoding="utf-8")
    (empty_folder / "examples").symlink_to(ROOT / "examples")
    python = shlex.quote(sys.executable)
    tools = f'python() {{ {python} "$@"; }}; splash-tune() {{ python -m tuner "$@"; }}'
    for sample in samples(page, "sh"):
        for command in commands_to_run(sample) * (sample["needs"] in available):
            environment = os.environ | {"PYTHONPATH": str(ROOT)}
            subprocess.run(["bash", "-c", f"{tools}; {command}"], env=environment, check=True, timeout=1800)


def flags_of(subcommand, capsys):
    with contextlib.suppress(SystemExit):
        arguments.parse([*subcommand, "--help"])
    return set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.M))


@on_each_page
def test_commands_have_the_flags_targets_and_extras_that_are_shown(page, capsys):
    def assert_takes(script, words):
        source = text_of(ROOT / script)
        assert [w for w in words if w.startswith("--") and not re.search(f'"(--)?{w[2:]}"', source)] == []

    whole = [command for sample in samples(page, "sh") for command in commands(sample)]
    mentioned = [span for span in code_spans(page) if re.match("(splash-tune|python|make|pip) ", span)]
    for command in whole + mentioned:
        match [word for word in shlex.split(command, comments=True) if not re.match("[A-Z_]+=", word)]:
            case ["splash-tune", *words] if command in whole:
                arguments.parse(words)
            case ["splash-tune", *words]:  # Prose may leave a flag's value out.
                subcommand = [word for word in words[:1] if not word.startswith("--")]
                assert {word for word in words if word.startswith("--")} <= flags_of(subcommand, capsys)
            case ["python", "-m", module, *words]:
                assert_takes(f"{module.replace('.', '/')}.py", words)
            case ["python", script, *words]:
                if script != "train.py":
                    assert_takes(script, words)
            case ["make", *targets]:
                assert set(targets) <= set(
                    re.findall(
                        r"[\w.-]+",
                        " ".join(
                            re.findall(r"^(?:.PHONY|\w+_TARGETS) ?:.*", text_of(ROOT / "Makefile"), re.M)
                        ),
                    )
                )
            case ["pip", "install", *words]:
                extras = tomllib.loads(text_of(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
                assert set(re.findall(r"\[(\w+)\]", " ".join(words))) <= extras.keys()
            case _:
                pytest.fail(f"nothing checks the command {command!r}")


@pytest.mark.parametrize("subcommand", [[], ["check"], ["defaults"], ["relayout"]], ids=str)
def test_every_flag_is_in_the_manual(subcommand, capsys):
    documented = {flag for page in PAGES for flag in re.findall(r"--[\w-]+", text_of(page))}
    flags = flags_of(subcommand, capsys)
    assert flags and flags - documented == set()


def test_the_api_page_has_every_public_name():
    assert {*splash_attn.__all__, *tuner.__all__} - set(re.findall(r"\w+", text_of(API))) == set()


def test_the_api_pages_signatures_are_the_real_ones():
    """Its `py` blocks hold signatures, where `python` blocks hold samples."""
    shown = "".join(sample["code"] for sample in samples(API, "py"))
    definitions = re.sub(r"^\w+\(.*?\)(?=$|  #)", r"def \g<0>: ...", shown, flags=re.S | re.M)
    functions = dict(vars(splash_attn.splash_attention_kernel))
    exec(definitions, functions)
    for name in (definition.name for definition in ast.parse(definitions).body):
        documented, real = (
            [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]
            for function in (functions[name], getattr(splash_attn, name))
        )
        assert documented == real, name


def test_the_files_and_folders_that_are_named_exist():
    folders = ("splash_attn", "tuner", "tests", "benchmarks", "examples", "scripts")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    known = [f"/{path.relative_to(ROOT).as_posix()}{'/' * path.is_dir()}" for path in paths]
    named = {span for page in PAGES for span in code_spans(page) if re.fullmatch(r"\w[\w/]*(\.py|/)", span)}
    missing = {name for name in named if not any(path.endswith(f"/{name}") for path in known)}
    assert missing - {f"{folder}/" for folder in folders} == set()


def anchors(page):
    """GitHub's: each heading in lower case, with hyphens for spaces and no other punctuation."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@on_each_page
def test_links_lead_to_files_and_headings(page):
    def is_broken(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    prose = re.sub(r"`[^`\n]*`", "", without_code_blocks(page))
    assert list(filter(is_broken, re.findall(r"\]\((?!https?:)([^)]+)\)", prose))) == []

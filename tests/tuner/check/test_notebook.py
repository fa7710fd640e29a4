import json
import subprocess
import sys

import pytest

from tuner.cli import arguments


@pytest.fixture
def run_notebook(request, monkeypatch):
    """Returns the commands that the cells start. Each is replaced by one that exits with the next status."""
    cells = json.loads((request.config.rootpath / "examples" / "check.ipynb").read_bytes())["cells"]
    settings, *rest = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    popen = subprocess.Popen

    def run(statuses=(0, 0), **edits):
        commands, names = [], {}

        def recorded(command, **options):
            commands.append(command[2:])
            return popen([sys.executable, "-c", f"exit({statuses[len(commands) - 1]})"], **options)

        monkeypatch.setattr(subprocess, "Popen", recorded)
        exec(settings, names)
        exec("\n".join(rest), names | edits)
        return commands

    return run


def test_it_installs_from_the_source_and_runs_the_check(run_notebook, tmp_path):
    (folder := tmp_path / "my checkout; $HOME").mkdir()
    install, (module, *flags) = run_notebook(SOURCE=f" {folder}\n", QUICK=True)
    assert install[:2] == ["pip", "install"] and install[-1] == f"splash-attn[tpu] @ {folder.as_uri()}"
    assert module == "tuner" and vars(arguments.parse(flags)) == {"command": "check", "quick": True}


@pytest.mark.parametrize(
    ("source", "statuses", "message"),
    [("", (), "Set SOURCE"), (".", (1,), "install failed"), (".", (0, 1), "did not pass")],
)
def test_it_stops_at_a_failure(source, statuses, message, run_notebook):
    with pytest.raises((ValueError, RuntimeError), match=message):
        run_notebook(statuses, SOURCE=source)

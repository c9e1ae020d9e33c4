import argparse
import json
import subprocess
import sys

import pytest

import pyrl
from pyrl.cli.main import main, run_handler
from pyrl.errors import InputError, RunError, Stopped

COMMANDS = ["run", "demos", "doctor", "report", "export"]
SHOW_EVERY_HELP = """
import contextlib, json, sys
before = set(sys.modules)
from pyrl.cli.main import main
for command in [[], *([name] for name in sys.argv[1:])]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
print(json.dumps(sorted(loaded - sys.stdlib_module_names)), file=sys.stderr)
"""


def test_help_loads_nothing_but_the_standard_library(pytestconfig):
    command = [sys.executable, "-c", SHOW_EVERY_HELP, *COMMANDS]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=pytestconfig.rootpath)
    assert json.loads(done.stderr) == ["pyrl"]
    assert all(f"usage: pyrl {name}" in done.stdout for name in COMMANDS)


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [(["--version"], 0, f"pyrl {pyrl.__version__}"), ([], 2, "COMMAND"), (["doktor"], 2, "invalid choice")],
)
def test_without_a_command(capsys, arguments, status, said):
    with pytest.raises(SystemExit) as ending:
        main(arguments)
    assert ending.value.code == status and said in "".join(capsys.readouterr())


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (InputError("Mend it."), 2, "Error: Mend it.\n"),
        (RunError("It broke."), 1, "Error: It broke.\n"),
        (Stopped(15), 143, "Stopped by SIGTERM.\n"),
    ],
)
def test_an_ending_becomes_one_message_and_a_status(capsys, error, status, said, debug):
    def handler(_):
        raise error

    assert run_handler(argparse.Namespace(handler=handler, debug=debug)) == status
    output, message = capsys.readouterr()
    assert output == "" and message.endswith(said)
    assert message.startswith("Traceback") if debug else message == said

"""Running an example's script in this process."""

import json
import sys
from unittest import mock

import pytest
from pretrained import run


def run_script(script, *arguments):
    with mock.patch.object(sys, "argv", [script.__file__, *map(str, arguments)]):
        run(script.main)


def refusal(script, *arguments):
    """The one line with which a script exits. Python prints it, and gives the status 1."""
    with pytest.raises(SystemExit) as stop:
        run_script(script, *arguments)
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))

import gc
import sys
from subprocess import CompletedProcess

import gymnasium
import pytest

from gymbal.cli import main


@pytest.fixture
def command_here(monkeypatch, capsys):
    """The command in this process, for a test of what it says that needs no process of its own."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    ids = set(gymnasium.registry)

    def command_here(*arguments):
        monkeypatch.setattr(sys, "argv", ["gymbal", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return CompletedProcess(arguments, ended.value.code, *capsys.readouterr())

    yield command_here
    gc.unfreeze()
    if sys.modules.pop("mine", None):  # the user's module, which may register simulators
        for name in gymnasium.registry.keys() - ids:
            del gymnasium.registry[name]

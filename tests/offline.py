"""Running what starts Ray. `python -m tests.offline MODULE` runs a module in the same way."""

import os
import shutil
import subprocess
import sys

from examples.loopback import VARIABLES
from tests.toys import ROOT


def without_a_network():
    """The words that put a command into a namespace with only loopback, where the system allows one."""
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        words = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        if subprocess.run([*words, "true"], capture_output=True).returncode == 0:
            return words
    return []


def run_offline(*arguments, timeout):
    """What Python prints with these arguments, and with only loopback."""
    command = [*without_a_network(), sys.executable, *arguments]
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | VARIABLES | {"PYTHONPATH": paths}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-10_000:]
    return done.stdout


def run_cases(path):
    """They share one start of Ray, in a process of their own."""
    run_offline("-m", "pytest", "-q", "--tb=short", str(path), timeout=900)


if __name__ == "__main__":
    sys.exit(subprocess.call([*without_a_network(), sys.executable, "-m", *sys.argv[1:]]))

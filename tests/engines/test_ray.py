import subprocess
import sys
from pathlib import Path

import pytest

import gymbal
from gymbal.testing import Counter
from tests.offline import VARIABLES, run_cases, without_a_network


@pytest.mark.needs("ray")
@pytest.mark.timeout(960)
def test_the_engine_on_a_cluster_of_two_nodes():
    run_cases(Path(__file__).with_name("ray_cases.py"))


@pytest.mark.needs("ray")
def test_it_never_starts_ray_itself(monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    code = """if True:
        import psutil, ray, gymbal, gymbal.engines.backends.ray
        ray.init = None
        make = lambda: gymbal.make("CartPole-v1", workers=1, engine="ray")
        for use in make, lambda: gymbal.engines.backends.ray.attach("local"):
            try:
                use()
            except gymbal.UsageError as error:
                print(error)
        print(ray.is_initialized(), psutil.Process().children())
    """
    command = [*without_a_network(), sys.executable, "-c", code]
    made, attached, state = subprocess.check_output(command, text=True).splitlines()
    assert "first call ray.init()" in made
    assert "a running cluster" in attached
    assert state == "False []"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "ray"}, "needs workers"),
        ({"workers": 1, "ray_options": {}}, 'are for engine="ray"'),
        ({"workers": 1, "processes_per_actor": 2}, 'are for engine="ray"'),
        ({"workers": 1, "engine": "ray", "processes_per_actor": 0}, "processes_per_actor must be"),
        ({"engine": "rey"}, "close matches: ray"),
    ],
)
def test_arguments_that_do_not_fit_the_engine_are_refused(options, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.make(Counter, **options)

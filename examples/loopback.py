"""Ray on this machine alone.

Left to its defaults, Ray looks up its address by a route to the internet, and asks the metadata servers of
three clouds where it runs, even with usage statistics off.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps a node's address at 127.0.0.1
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or building an algorithm would start Ray with its defaults
}


@contextmanager
def local_ray(**settings: Any) -> Iterator[None]:
    """Start Ray on 127.0.0.1, with `settings` for `ray.init`. Import Ray inside the block, not before."""
    with offline_environment():
        import ray

        try:
            ray.init(address="local", _node_ip_address="127.0.0.1", **node_settings(**settings))
            yield
        finally:
            ray.shutdown()


def node_settings(**settings: Any) -> dict[str, Any]:
    """`settings`, with those that keep a Ray node from contacting a metadata server."""
    resources = {**settings.pop("resources", {}), "TPU": 0}  # counting one asks for its metadata
    return dict(include_dashboard=False, num_gpus=0, resources=resources, **settings)


@contextmanager
def offline_environment() -> Iterator[None]:
    """Set the variables and the home folder that each process of Ray must start with."""
    _require_no_early_import()
    before = {name: os.environ.get(name) for name in [*VARIABLES, "HOME"]}
    with tempfile.TemporaryDirectory() as home:
        # With this file, Ray knows its provider and asks no cloud.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(VARIABLES, HOME=home)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


def _require_no_early_import() -> None:
    """Ray reads two of the variables once, when it is imported."""
    constants, hook = (
        sys.modules.get(f"ray._private.{name}") for name in ("ray_constants", "auto_init_hook")
    )
    if "ray" in sys.modules and (
        getattr(constants, "ENABLE_RAY_CLUSTER", True) or getattr(hook, "enable_auto_connect", True)
    ):
        raise RuntimeError(
            f"Ray was imported too early: import it inside local_ray(), or first set {VARIABLES}"
        )

"""What the tests of JAX simulators share."""

import contextlib

import numpy as np
import pytest

from gymbal.core.arguments import world_seeds


@pytest.fixture(scope="module")
def quick_compiler(tmp_path_factory):
    """XLA optimises little, and compiles each program once for all the envs of a module."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    settings = {
        "jax_disable_most_optimizations": True,
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("xla")),
        "jax_persistent_cache_min_compile_time_secs": 0.05,
    }
    before = {name: getattr(jax.config, name, None) or jax.config.values[name] for name in settings}
    for values in (settings, before):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        if values is settings:
            yield


def keys_of(seed, num_envs, world):
    """The keys of one world's calls, as the manual gives them."""
    key = np.array(divmod(world_seeds(seed, num_envs)[world], 2**32), np.uint32)
    while True:
        yield key
        key = key + np.array([0x9E3779B9, 0x7F4A7C15], np.uint32)


@contextlib.contextmanager
def without_compiling():
    import jax

    compiled, is_watching = [], [True]
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event) if is_watching and "compile" in event else None
    )
    try:
        yield
    finally:
        is_watching.clear()
    assert not compiled

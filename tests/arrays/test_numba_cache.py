import errno

import pytest
from numba.core import caching, config

from gymbal.arrays.numba_cache import cached_njit

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Compiles a function anew from its file, and gives its answer and whether that came from the disk."""
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "cache"))

    def run(body, imported=0):
        (tmp_path / "kernel.py").write_text(f"def answer(): return {body}\n")
        scope = {"IMPORTED": imported, "__name__": __name__}
        exec(compile((tmp_path / "kernel.py").read_text(), str(tmp_path / "kernel.py"), "exec"), scope)
        answer = cached_njit(scope["answer"])
        return answer(), bool(answer.stats.cache_hits)

    return run


def fail_with(number):
    def fail(*args):
        raise OSError(number, "the cache folder refuses")

    return fail


def test_code_is_loaded_until_its_file_or_an_imported_number_changes(run):
    assert [run("IMPORTED", 1), run("IMPORTED", 1)] == [(1, False), (1, True)]
    assert [run("IMPORTED", 2), run("IMPORTED + 10", 2)] == [(2, False), (12, False)]


def test_without_a_writable_folder_code_is_compiled_each_time(run, monkeypatch):
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", fail_with(errno.EROFS))
    assert [run("1"), run("1")] == [(1, False)] * 2


def test_a_disk_that_fills_between_index_and_data_does_not_bring_back_old_code(run, monkeypatch):
    run("1")
    monkeypatch.setattr(caching.IndexDataCacheFile, "_save_data", fail_with(errno.ENOSPC))
    assert [run("22"), run("22")] == [(22, False)] * 2


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_written_anew(run, tmp_path, suffix):
    run("1")
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:20])
    assert [run("1"), run("1")] == [(1, False), (1, True)]

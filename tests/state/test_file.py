"""The file of a snapshot."""

import numpy as np
import pytest
import safetensors.numpy

import gymbal
from gymbal._utils.files import read_tensors
from gymbal.core.errors import FormatError
from gymbal.state.file import read_file, write_file


def test_a_tree_comes_back_and_equal_arrays_are_stored_once(tmp_path):
    table = np.random.default_rng(0).random(1000)
    worlds = [{"table": table.copy(), "own": np.array([n], np.int16), "big": 2**127} for n in range(500)]
    write_file("a", worlds)
    assert (tmp_path / "a").stat().st_size < table.nbytes + 500 * 32
    assert repr(read_file("a")[-1]) == repr(worlds[-1])
    assert not read_file("a")[0]["table"].flags.writeable


def test_a_file_that_is_cut_short_or_has_a_wrong_byte_is_refused(tmp_path):
    write_file("a", {"x": np.arange(3)})
    whole = (tmp_path / "a").read_bytes()
    for at in range(0, len(whole), 3):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            (tmp_path / "b").write_bytes(content)
            with pytest.raises(FormatError, match=r"^b "):
                read_file("b")


def test_a_pipeline_and_a_newer_version_are_refused_by_name(tmp_path):
    gymbal.Pipeline([]).save("pipeline")
    with pytest.raises(FormatError, match=r"not a gymbal snapshot, but a pipeline"):
        read_file("pipeline")
    write_file("a", None)
    with pytest.raises(FormatError, match=r"not a gymbal pipeline, but a snapshot"):
        gymbal.Pipeline.load("a")
    tensors, metadata = read_tensors(tmp_path / "a")
    safetensors.numpy.save_file(tensors, "a", metadata | {"format_version": "2"})
    with pytest.raises(FormatError, match="format version 2, but this gymbal reads up to 1"):
        read_file("a")

import weakref

import numpy as np
import pytest

from gymbal.arrays.buffer_pool import block_recycler, recycler


def large():
    return recycler((100_000,), np.dtype(np.float32))


def test_an_array_that_was_let_go_comes_back_as_new():
    new = large()
    first = new()
    first[:], first.flags.writeable = 7, False
    del first
    again = new()
    assert again.flags.writeable
    assert (again == 7).all()


@pytest.mark.parametrize("hold", [np.asarray, lambda array: array[5:][::2], memoryview, np.from_dlpack])
def test_an_array_that_is_held_in_any_way_is_left_alone(hold):
    new, kept = large(), []
    for count in range(10):
        array = new()
        array[:] = count
        kept.append(hold(array))
        del array
    assert [each[0] for each in kept] == list(range(10))


def test_objects_in_a_large_array_are_freed_with_it():
    array, entry = recycler((100_000,), np.dtype(object))(), set()
    array[0], watch = entry, weakref.ref(entry)
    del array, entry
    assert watch() is None


@pytest.mark.parametrize("rows", [4, 2**16])
@pytest.mark.parametrize("hold", [lambda row: row, lambda row: row[1:].reshape(-1, 1), memoryview])
def test_a_block_is_reused_only_when_nothing_refers_to_any_of_its_rows(rows, hold):
    new, held = block_recycler(((2, rows), np.dtype(bool)), ((3, rows), np.dtype(np.float32))), []
    assert len({new()[0][1].ctypes.data for _ in range(9)}) == 2
    for number in range(9):
        (_, block), views = new()
        block[...] = number
        held.append(hold(views[3]))
        del block, views, _
    assert [np.asarray(row).flat[0] for row in held] == list(range(9))

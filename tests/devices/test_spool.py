import tracemalloc

import numpy as np

from etprof.devices.spool import Spool

MEGABYTE = 1 << 20


def layer_output(number):
    return np.full((4, MEGABYTE // 16), number, np.float32)


def test_outputs_come_back_as_they_came_from_memory_and_from_disk():
    outputs = [*map(layer_output, range(7)), np.array(True), np.zeros((0, 3), np.int64)]
    spool = Spool()
    spool.values = [spool.keep(each) for each in outputs]
    for number in (6, 0, 8, 4, 7, 3, 6):
        np.testing.assert_array_equal(spool[number], outputs[number], strict=True)


def test_many_outputs_take_no_more_memory_than_a_few():
    spool = Spool()
    tracemalloc.start()
    try:
        spool.values = [spool.keep(layer_output(number)) for number in range(30)]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 6 * MEGABYTE
    assert spool[29].min() == 29

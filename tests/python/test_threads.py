"""Threads, exit, leaks, and a second extension."""

import gc
import importlib.util
import os
import resource
import shutil
import sys
import sysconfig
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import probe
import pytest


def test_free_threaded_python_stays_so():
    gil = sys._is_gil_enabled() if sys.version_info >= (3, 13) else True
    assert gil != bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def test_many_threads_share_and_never_see_a_torn_write():
    shared, ones, ours = np.zeros(64, "f4"), np.ones(64, "f4"), probe.arange(4)

    def work(thread):
        done = 0
        for _ in range(3000):
            assert np.from_dlpack(ours).tolist() == probe.view(probe.through_candle(ours)) == [0, 1, 2, 3]
            try:
                probe.assign(shared, ones * thread)
                assert len(set(probe.view(shared))) == 1
                done += 1
            except BufferError as error:
                assert "already borrowed" in str(error)
        return done

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(work, range(8))) > 0


def test_only_one_thread_gets_a_capsule():
    def take(capsule):
        try:
            return len(probe.view(capsule))
        except BufferError:
            return 0

    with ThreadPoolExecutor(4) as pool:
        capsules = [probe.arange(1).__dlpack__() for _ in range(2000)]
        assert sum(pool.map(lambda _: sum(map(take, capsules)), range(4))) == len(capsules)


def test_a_large_copy_lets_other_threads_run(lets_go_of_the_gil):
    source = np.ones((4000, 4000), "f4").T
    assert lets_go_of_the_gil(lambda: probe.through_candle(source))


def test_a_numpy_argument_keeps_the_gil(lets_go_of_the_gil):
    array, has_gil = np.zeros(8, "f4"), not sysconfig.get_config_var("Py_GIL_DISABLED")
    assert lets_go_of_the_gil(lambda: (probe.view(array[::2]), probe.number(array))) != has_gil


@pytest.mark.parametrize("is_variable", [True, False])
def test_candles_in_place_writes_never_wait_for_an_argument(isolated, is_variable):
    isolated(f"""
        import threading, time, numpy as np
        weights = probe.programs.Weights(4, {is_variable})
        weights.step(weights.export())
        assert probe.values(weights.export()) == [1] * 4

        def train():
            for _ in range(300):
                weights.step(np.ones(4, "f4"))
                time.sleep(0)

        trainer, large = threading.Thread(target=train), np.ones(1 << 19, "f4")
        trainer.start()
        while trainer.is_alive():
            probe.programs.while_viewing(weights.export(), lambda: (probe.copy(large), time.sleep(0.0001)))
        assert probe.values(weights.export()) == [2] * 4
    """)


def test_a_swapped_candle_buffer_is_an_error_for_every_way_out():
    weights = probe.programs.Weights(4, False)
    tensor = weights.export()
    weights.swap_buffer()
    for take in probe.Tensor.__dlpack__, np.from_dlpack, np.asarray, probe.Tensor.to_numpy, probe.view:
        with pytest.raises(RuntimeError, match="replaced"):
            take(tensor)


@pytest.mark.parametrize("view", [probe.programs.while_viewing, probe.programs.while_slicing])
def test_viewed_candle_argument_survives_buffer_swap(view):
    # Large enough that the allocator unmaps the replaced buffer.
    weights = probe.programs.Weights(1 << 23, False)
    weights.step(np.zeros(1 << 23, "f4"))
    assert view(weights.export(), weights.swap_buffer) == 1 << 23


def test_buffer_release_hook_receives_valid_view():
    released = []

    class Recorder(bytearray):
        def __release_buffer__(self, view):
            released.append((view.shape, view.strides, view.tobytes()))

    probe.copy(Recorder(b"abc"))
    # Python calls the hook from 3.12 on.
    assert released == ([((3,), (1,), b"abc")] if sys.version_info >= (3, 12) else [])


def test_batches_dropped_on_a_worker_do_not_pile_up_while_rust_keeps_the_gil():
    alive, counts, interval = weakref.WeakValueDictionary(), [], sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        batches = (alive.setdefault(index, np.zeros(4)) for index in range(500))
        probe.programs.drain(batches, lambda: counts.append(len(alive)))
    finally:
        sys.setswitchinterval(interval)
    assert len(counts) == 500 and max(counts) <= (50 if sysconfig.get_config_var("Py_GIL_DISABLED") else 1)


def test_a_drop_on_a_joined_thread_neither_hangs_nor_lingers(isolated):
    isolated("""
        import sys, time, weakref, numpy as np, raw
        if sys.version_info < (3, 13):  # After a subinterpreter, CPython's own test of the GIL always says yes.
            import _xxsubinterpreters as interpreters
            interpreters.destroy(interpreters.create())
        producer, array = raw.Producer(), np.zeros(3)
        alive = weakref.ref(array)
        probe.drop_on_thread(producer), probe.drop_on_thread(array), probe.drop_on_thread(array.__dlpack__())
        del array
        for _ in range(2000):  # No further call into the extension.
            if alive() is None and producer.deleted == 1:
                break
            time.sleep(0.005)
        else:
            raise AssertionError("still held")
    """)


@pytest.mark.parametrize("attempt", range(4))
def test_live_imports_and_drops_at_exit_are_harmless(isolated, attempt):
    result = isolated("""
        import numpy as np
        kept = [probe.Held(np.zeros(3, "f4")), probe.identity(np.zeros(3).__dlpack__()), probe.arange(3).__dlpack__()]
        for delay in range(0, 40_000, 200):
            probe.drop_later(np.zeros(3).__dlpack__(), delay)
    """)
    assert result.stderr == ""


def test_a_million_exchanges_leave_nothing_behind(live):
    array, wrong, ours = np.zeros(4, "f4"), np.zeros(4), probe.arange(4)

    def exchange(rounds):
        for _ in range(rounds):
            probe.number(array)
            probe.identity(array).to_numpy()
            np.from_dlpack(probe.arange(4))
            probe.identity(array.__dlpack__())
            ours.__dlpack__()
            probe.arange(4).__dlpack__(max_version=(1, 0))
            np.asarray(probe.through_candle(array))
            for call, arguments in (probe.view, [wrong]), (probe.view, [ours.shape]), (probe.assign, [array, array]):
                try:
                    call(*arguments)
                except (TypeError, BufferError):
                    continue
                raise AssertionError("it was accepted")
        gc.collect()  # Free-threaded Python adds up a type's per-thread counts only then.

    def resident():
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * resource.getpagesize()

    exchange(5_000)
    # With PyO3 0.28, each instance of a class leaves a reference to that class.
    watched = [array, wrong, ours, array.dtype, *[probe.Tensor] * ("OTHER_VERSIONS" not in os.environ)]
    references, memory = list(map(sys.getrefcount, watched)), resident()
    exchange(100_000)
    assert list(map(sys.getrefcount, watched)) == references and live() == 1
    assert resident() - memory < 1 << 20


def test_two_extensions_work_side_by_side(tmp_path, live):
    spec = importlib.util.spec_from_file_location("second.probe", shutil.copy(probe.__file__, tmp_path))
    second = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(second)
    assert second.Tensor is not probe.Tensor

    theirs = second.identity(probe.arange(3))
    second.assign(theirs, np.ones(3, "f4"))
    assert probe.view(theirs) == [1, 1, 1] and (live(), second.live()) == (1, 0)
    assert not second.facts(probe.arange(3, False)).writable
    alive = weakref.ref(theirs)
    del theirs
    assert alive() is None and live() == 0

import gc
import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import time

import pytest

os.environ.setdefault("JAX_ENABLE_X64", "1")


@pytest.fixture
def isolated():
    """Runs code in a new interpreter, where a crash or a hang fails only this test."""

    def run(code, **environment):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
        command = [sys.executable, "-X", "faulthandler", "-c", "import probe\n" + textwrap.dedent(code)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=240, env=environment)
        assert result.returncode == 0, result.stderr
        return result

    return run


def load_second_extension(directory):
    """Another copy of the extension, which shares no Rust state with the first."""
    import probe

    modules = dict(sys.modules)
    spec = importlib.util.spec_from_file_location("second.probe", shutil.copy(probe.__file__, directory))
    second = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(second)
    sys.modules.update(modules)
    return second


def get_resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.fixture
def live():
    """How many more of `probe.arange`'s arrays are alive than when the test began."""
    import probe

    gc.collect()
    before = probe.live()
    return lambda: probe.live() - before


@pytest.fixture
def eventually():
    """Whether a condition comes to hold. Deleters that are called without the GIL release a moment later."""

    def wait(condition):
        deadline = time.monotonic() + 10
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.01)
        return condition()

    return wait


@pytest.fixture
def lets_go_of_the_gil():
    """Whether another thread gets to run during many calls of a function."""

    def check(call):
        ticks, stop, interval = [], threading.Event(), sys.getswitchinterval()

        def tick():
            while not stop.is_set():
                ticks.append(None)
                time.sleep(0.0001)

        call()
        thread = threading.Thread(target=tick)
        sys.setswitchinterval(1000)  # Only letting go of the GIL can now switch threads.
        try:
            thread.start()
            before, deadline = len(ticks), time.monotonic() + 0.3
            while time.monotonic() < deadline:
                call()
            return len(ticks) > before
        finally:
            sys.setswitchinterval(interval)
            stop.set()
            thread.join()

    return check

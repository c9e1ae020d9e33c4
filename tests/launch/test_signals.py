import signal
import subprocess
import sys
import threading

from pyrl.launch.signals import StopGuard

# A stop whose saving never ends.
STUBBORN = """
import time
from pyrl.errors import Stopped
from pyrl.launch.signals import StopGuard

with StopGuard():
    try:
        print("running", flush=True)
        time.sleep(600)
    except Stopped:
        print("saving", flush=True)
        time.sleep(600)
"""


def test_a_second_ctrl_c_stops_at_once():
    with subprocess.Popen([sys.executable, "-c", STUBBORN], stdout=subprocess.PIPE, text=True) as process:
        for stage in ("running", "saving"):
            assert process.stdout.readline().strip() == stage
            process.send_signal(signal.SIGINT)
        # Without the second one, the guard would wait 25 s.
        assert process.wait(15) == 128 + signal.SIGINT


def test_no_thread_outlives_the_guard():
    # One that did would free the trainer's tensors while Python exits, which aborts the process.
    before = set(threading.enumerate())
    for _ in range(20):
        with StopGuard():
            assert set(threading.enumerate()) > before
        assert set(threading.enumerate()) <= before

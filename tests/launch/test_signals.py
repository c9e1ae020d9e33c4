import signal
import subprocess
import sys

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

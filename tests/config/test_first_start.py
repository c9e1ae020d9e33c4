import os
import subprocess
import sys


def test_a_process_waits_for_the_cache_that_another_is_writing(tmp_path):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", "import yapf"], env=env, check=True)
    cache = next(tmp_path.rglob("PatternGrammar*"))
    whole = cache.read_bytes()
    cache.write_bytes(b"")
    # The process says when it has found the file empty.
    code = "import time; nap = time.sleep; time.sleep = lambda s: (print(flush=True), nap(s))\n"
    with subprocess.Popen(
        [sys.executable, "-c", code + "import pyrl.registry"], env=env, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline() == b"\n"
        cache.write_bytes(whole)
        process.communicate()
    assert process.returncode == 0

"""Headless Chromium, driven over its DevTools pipe, so that it opens no port."""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

from tests.conftest import skip_or_fail

_FLAGS = [
    *("--headless", "--disable-gpu", "--no-first-run", "--remote-debugging-pipe", "--hide-scrollbars"),
    *("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


class Tab:
    def __init__(self, channel):
        self.events = []
        self._channel, self._unread, self._ids, self._session = channel, b"", itertools.count(1), {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._channel.sendall(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != request["id"]:
            pass
        assert "error" not in message, message
        return message["result"]

    def open(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.absolute().as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()

    def resize(self, width, height=900):
        metrics = dict(width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setDeviceMetricsOverride", **metrics)

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def _receive(self):
        while b"\0" not in self._unread:
            received = self._channel.recv(1 << 20)
            assert received, "Chromium has ended"
            self._unread += received
        message, self._unread = self._unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]


@contextmanager
def chromium_tab(profile):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or skip_or_fail("chromium")
    # Chromium refuses to start its sandbox as root.
    flags = [*_FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    ours, theirs = socket.socketpair()
    ours.settimeout(120)
    # It takes commands on descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&0 </dev/null', "sh", program, *flags]
    with theirs:
        browser = subprocess.Popen(command, stdin=theirs, stderr=subprocess.DEVNULL, start_new_session=True)
    try:
        yield Tab(ours)
    finally:
        ours.close()
        with suppress(ProcessLookupError):
            os.killpg(browser.pid, signal.SIGKILL)
        browser.wait()

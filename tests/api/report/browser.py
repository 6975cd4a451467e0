"""Drives headless Chromium through its DevTools protocol, over a pair of pipes."""

import fcntl
import json
import os
import select
import shutil
import sys

PATIENCE_SECONDS = 120
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # Containers and root have none, and the pages are our own.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


class Browser:
    def __init__(self, profile):
        program = shutil.which("chromium")
        if program is None:
            sys.exit("this test needs chromium on PATH: apt-get install chromium")
        commands_in, self.commands = os.pipe()
        self.replies, replies_out = os.pipe()
        # Chromium reads descriptor 3 and writes 4. Its ends move above those first.
        ends = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 5) for end in (commands_in, replies_out)]
        self.process = os.posix_spawn(
            program,
            [program, *FLAGS, f"--user-data-dir={profile}"],
            os.environ,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, ends[0], 3),
                (os.POSIX_SPAWN_DUP2, ends[1], 4),
                (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
            ],
        )
        for end in (commands_in, replies_out, *ends):
            os.close(end)
        self.unread = b""
        self.calls = 0
        self.events = []
        self.session = {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def close(self):
        os.close(self.commands)  # Which ends the browser.
        os.waitpid(self.process, 0)
        os.close(self.replies)

    def receive(self):
        while b"\0" not in self.unread:
            ready, _, _ = select.select([self.replies], [], [], PATIENCE_SECONDS)
            piece = os.read(self.replies, 1 << 20) if ready else b""
            if not piece:
                raise RuntimeError("Chromium has ended, or does not answer")
            self.unread += piece
        text, _, self.unread = self.unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def call(self, method, **params):
        self.calls += 1
        command = {"id": self.calls, "method": method, "params": params, **self.session}
        os.write(self.commands, json.dumps(command).encode() + b"\0")
        while (reply := self.receive()).get("id") != self.calls:
            pass
        if "error" in reply:
            raise RuntimeError(f"{method}: {reply['error']}")
        return reply["result"]

    def events_of(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, path, width=1200, scheme="light"):
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=900,
            deviceScaleFactor=1,
            mobile=False,
        )
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.events_of("Page.loadEventFired"):
            self.receive()
        self.evaluate("new Promise(r => requestAnimationFrame(() => requestAnimationFrame(r)))")

    def evaluate(self, expression):
        reply = self.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        if "exceptionDetails" in reply:
            raise RuntimeError(f"{expression}: {reply['result'].get('description')}")
        return reply["result"].get("value")

    def of_each(self, selector, expression):
        """The expression's value for each element `e` that matches."""
        elements = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{elements}.map(e => {expression})")

    def texts(self, selector):
        return self.of_each(selector, "e.textContent")

    def type_into(self, selector, text):
        self.of_each(selector, "{ e.focus(); e.select() }")
        self.call("Input.insertText", text=text)

    def press(self, label):
        self.of_each("button", f"e.textContent === {json.dumps(label)} && e.click()")

    def mouse(self, action, selector, across, down):
        """At these shares of an element's width and height."""
        self.of_each(selector, "e.scrollIntoView({block: 'center'})")
        [box] = self.of_each(selector, "e.getBoundingClientRect().toJSON()")
        x, y = box["x"] + across * box["width"], box["y"] + down * box["height"]
        self.call("Input.dispatchMouseEvent", type=action, x=x, y=y, button="left", clickCount=1)

    def errors(self):
        thrown = self.events_of("Runtime.exceptionThrown")
        return thrown + [
            e for e in self.events_of("Log.entryAdded") if e["entry"]["level"] == "error"
        ]

    def requests(self):
        return [event["request"]["url"] for event in self.events_of("Network.requestWillBeSent")]

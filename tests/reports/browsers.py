"""Chromium through Playwright and Firefox through WebDriver BiDi, behind the few calls that the tests need.

Neither can resolve a host name, so no test can reach a tile server but its own.
"""

import base64
import json
import re
import shutil
import subprocess
import time
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import websocket
from playwright.sync_api import sync_playwright


class Tab:
    """A browser tab. `errors` collects exceptions and console output, and `requested_urls` its HTTP requests."""

    def open(self, file, size=(1280, 800), state=""):
        self.navigate("about:blank")
        self.resize(*size)
        self.errors.clear()
        self.requested_urls.clear()
        self.navigate(f"file://{file}{state}")
        self.wait_until_idle()

    def record_request(self, url):
        if url.startswith("http"):
            self.requested_urls.append(url)

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not (value := self.evaluate(condition)):
            assert time.monotonic() < deadline, (condition, self.errors)
            time.sleep(0.02)
        return value

    def wait_until_idle(self):
        """Wait until the map is drawn and no animation is running."""
        self.wait_until("Boolean(window.report)")
        busy = (
            "[aria-busy], canvas.due, canvas:not(.leaflet-tile-loaded), .leaflet-pan-anim, .leaflet-zoom-anim"
        )
        self.wait_until(f"new Promise(requestAnimationFrame).then(() => !document.querySelector('{busy}'))")

    def get_texts(self, selector):
        raw_texts = self.evaluate(
            f"[...document.querySelectorAll({selector!r})].filter(e => e.offsetParent).map(e => e.innerText)"
        )
        return [" ".join(text.split()) for text in raw_texts]

    def get_text(self, selector):
        return " ".join(self.get_texts(selector))

    def get_box(self, selector):
        """Scroll the element into view, and return its bounding rectangle."""
        return self.evaluate(
            f"""(e => (e.scrollIntoView({{block: 'nearest'}}), e.getBoundingClientRect().toJSON()))
            (document.querySelector({selector!r}))"""
        )

    def click(self, selector):
        box = self.get_box(selector)
        self.click_at(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        self.wait_until_idle()

    def set_control(self, name, value):
        """Set the control `name` to `value` and fire its input event, as a menu or date picker does."""
        self.evaluate(
            f"""(e => (e.value = {json.dumps(value)}, e.dispatchEvent(new Event('input', {{bubbles: true}}))))
            (document.querySelector('[name={name}]'))"""
        )
        self.wait_until_idle()


class Chromium(Tab):
    def __init__(self, page):
        self.errors, self.requested_urls = [], []
        page.on("request", lambda request: self.record_request(request.url))
        page.on("console", lambda message: self.errors.append(message.text))
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("dialog", lambda dialog: self.errors.append(dialog.message))
        self.navigate, self.evaluate, self.screenshot = page.goto, page.evaluate, page.screenshot
        self.click_at, self.press, self.reload = page.mouse.click, page.keyboard.press, page.reload
        self.double_click_at = page.mouse.dblclick
        self.resize = lambda width, height: page.set_viewport_size({"width": width, "height": height})


class Firefox(Tab):
    def __init__(self, socket):
        self.errors, self.requested_urls, self._socket = [], [], socket
        self._send("session.new", capabilities={})
        self._context = self._send("browsingContext.create", type="tab")["context"]
        events = ["log.entryAdded", "browsingContext.userPromptOpened", "network.beforeRequestSent"]
        self._send("session.subscribe", events=events, contexts=[self._context])

    def _send(self, method, **params):
        self._socket.send(json.dumps({"id": 0, "method": method, "params": params}))
        while (response := json.loads(self._socket.recv()))["type"] == "event":
            if "request" in (event := response["params"]):
                self.record_request(event["request"]["url"])
            else:
                self.errors.append(event)
        assert response["type"] == "success", response
        return response["result"]

    def _send_to_tab(self, method, **params):
        return self._send(method, context=self._context, **params)

    def navigate(self, url):
        self._send_to_tab("browsingContext.navigate", url=url, wait="complete")

    def reload(self):
        self._send_to_tab("browsingContext.reload", wait="complete")

    def resize(self, width, height):
        self._send_to_tab("browsingContext.setViewport", viewport={"width": width, "height": height})

    def screenshot(self):
        return base64.b64decode(self._send_to_tab("browsingContext.captureScreenshot")["data"])

    def evaluate(self, expression):
        wrapped = f"(async () => JSON.stringify(await ({expression}) ?? null))()"
        evaluation = self._send(
            "script.evaluate", expression=wrapped, target={"context": self._context}, awaitPromise=True
        )
        assert evaluation["type"] == "success", evaluation
        return json.loads(evaluation["result"]["value"])

    def _perform_actions(self, device, *actions):
        self._send_to_tab(
            "input.performActions", actions=[{"type": device, "id": device, "actions": actions}]
        )

    def click_at(self, x, y):
        presses = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        self._perform_actions("pointer", {"type": "pointerMove", "x": x, "y": y}, *presses)

    def double_click_at(self, x, y):
        presses = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp") * 2]
        self._perform_actions("pointer", {"type": "pointerMove", "x": x, "y": y}, *presses)

    def press(self, key):
        code = chr({"Tab": 0xE004, "Enter": 0xE007, "Escape": 0xE00C, "ArrowLeft": 0xE012}[key])
        self._perform_actions("key", *({"type": kind, "value": code} for kind in ("keyDown", "keyUp")))


def _find_program(name):
    path = shutil.which(name)
    assert path, f"These tests need {name} on the PATH."
    return path


@contextmanager
def chromium():
    no_dns_flag = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        options = {"executable_path": _find_program("chromium"), "args": [no_dns_flag, "--no-proxy-server"]}
        yield Chromium(playwright.chromium.launch(**options).new_page())


@contextmanager
def firefox():
    with TemporaryDirectory() as profile:
        with open(f"{profile}/user.js", "w") as settings:
            settings.write('user_pref("network.dns.disabled", true);\nuser_pref("network.proxy.type", 0);\n')
        command = [
            _find_program("firefox-esr"),
            "--headless",
            "--profile",
            profile,
            "--remote-debugging-port=0",
        ]
        with (
            open(f"{profile}/log", "w+") as log,
            subprocess.Popen(command, stdout=log, stderr=log) as process,
        ):
            try:
                while not (address := re.search(r"ws://\S+(?=\n)", Path(log.name).read_text())):
                    assert process.poll() is None, Path(log.name).read_text()
                    time.sleep(0.1)
                with closing(
                    websocket.create_connection(f"{address[0]}/session", suppress_origin=True)
                ) as socket:
                    yield Firefox(socket)
            finally:
                process.terminate()

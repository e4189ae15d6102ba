"""A server of `browse` in this process, and its page in Chromium."""

import http.client
import json
import re
import shlex
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

from tests.curate.kit import keys, run
from wdspipe.curate.browser.server import browser_for
from wdspipe.curate.joining import JoinedFiles
from wdspipe.curate.predictions import Reading
from wdspipe.processes import Work


@contextmanager
def served(shards, box_style=None, **files):
    with browser_for([str(shards)], JoinedFiles(**files), Reading.named(box_style, None), Work(), 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def killed_after(shards, port=0):
    """The command, in a process of its own."""
    command = [sys.executable, "-m", "wdspipe", "browse", shards, "--port", str(port), "--workers", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            link, port, token = re.search(r"(http.*:(\d+)/\?token=(\S+))", process.stdout.readline()).groups()
            yield SimpleNamespace(link=link, server_address=("127.0.0.1", int(port)), token=token)
        finally:
            process.kill()


def fetch(server, path, body=None, **headers):
    connection = http.client.HTTPConnection(*server.server_address)
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    reply = connection.getresponse()
    with reply:
        return reply.status, reply.read()


def ask(server, question, **body):
    return json.loads(fetch(server, f"/api/{question}?token={server.token}", body)[1])


@contextmanager
def opened(browser, server):
    """The page, which must meet no error and fetch nothing from elsewhere."""
    with browser.new_context(viewport={"width": 1300, "height": 800}) as context:
        context.set_default_timeout(15_000)
        page, errors, fetched = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda said: "Failed to load resource" in said.text or errors.append(said.text))
        page.on("response", lambda reply: reply.status in (200, 206, 400, 403) or errors.append(reply.url))
        page.on("request", lambda request: fetched.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(server.link)
        page.locator(".card").first.wait_for()
        yield page
        assert errors == []
        assert all(url.removeprefix("blob:").startswith((server.link.partition("?")[0], "data:")) for url in fetched)


def found(page, text):
    page.locator("#found", has_text=re.compile(f"^{text}$")).wait_for()


def shown(page, cards=".card"):
    return page.locator(f"#grid {cards} .key").all_inner_texts()


def saved(page, kind):
    """The keys that a command of the open sheet selects, which are as many as it says."""
    section = page.locator(f"#saving[open] #{kind}-command")
    words = shlex.split(section.locator("code").text_content())
    run(*words[1:], "--overwrite")
    chosen = keys(words[3])
    assert f": {len(chosen)} sample" in section.locator("h3").inner_text()
    return chosen

"""usage: browser_check.py SITE SHADERS

Opens SITE/check/ in headless Chromium, prints what it reports, and saves the WGSL that it compiled
into SHADERS. Fails if a check does, or if a file under shaders/ was never compiled.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Empty, Queue

ROOT = Path(__file__).resolve().parents[2]
# Cooperative matrices are wgpu's own extension, and only they need `ranges`.
NEVER_IN_A_BROWSER = {"matrix", "matrix_backward", "matrix_key_stats", "bf16_ranges"}
SILENCE_SECONDS = 300

posts: Queue[tuple[str, str]] = Queue()


class Handler(SimpleHTTPRequestHandler):
    def do_POST(self) -> None:
        posts.put((self.path, self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self.send_response(204)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def chromium(url: str) -> Iterator[None]:
    command = [ROOT / "scripts/chromium", "--enable-unsafe-webgpu", url]
    with tempfile.TemporaryFile("w+") as log:
        browser = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, start_new_session=True
        )

        def report_exit() -> None:
            status = browser.wait()
            log.seek(0)
            posts.put(("/end", f"Chromium ended with status {status}:\n{log.read()}"))

        watcher = threading.Thread(target=report_exit)
        watcher.start()
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(browser.pid, signal.SIGTERM)
            watcher.join()


def follow(shaders: Path) -> str:
    """Handles the page's posts until its last. Returns what went wrong, if anything."""
    compiled: list[str] = []
    while True:
        try:
            path, body = posts.get(timeout=SILENCE_SECONDS)
        except Empty:
            return f"the page said nothing for {SILENCE_SECONDS} s"
        if path == "/end":
            return body or forgotten(compiled)
        if path.startswith("/shader/"):
            compiled.append(Path(path).name)
            (shaders / f"{compiled[-1]}-{len(compiled)}.wgsl").write_text(body)
        else:
            print(body, flush=True)


def forgotten(compiled: list[str]) -> str:
    kernels = {file.stem for file in ROOT.glob("shaders/*/*.wgsl") if file.parent.name != "common"}
    missing = ", ".join(sorted(kernels - NEVER_IN_A_BROWSER - set(compiled)))
    return missing and f"no case in the tests' `default_limits` compiles: {missing}"


def main(site: str, shaders: str) -> str | None:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with chromium(f"http://127.0.0.1:{server.server_port}/check/"):
            return follow(Path(shaders)) or None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)

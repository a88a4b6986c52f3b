"""capture.py with signals, closed pipes and a full disk. Needs only the standard library."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import capture

# The script, with a stand-in for the model that writes two layers and then runs `{fault}`.
PROGRAM = """
import pathlib, resource, signal, sys, types
import capture

def record(name, model, given, folder):
    for layer in range(2):
        (folder / f"layer_00{{layer}}.safetensors").write_bytes(b"layer")
    {fault}
    return types.SimpleNamespace(layers=[0, 1], tokens=3)

def after_first_move(action):
    rename = pathlib.Path.rename
    pathlib.Path.rename = lambda *paths: (rename(*paths), action())

for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(stop, signal.SIG_DFL)
capture.require_libraries = capture.load_model = capture.text_input = lambda *_, **__: None
capture.record = record
sys.exit(capture.main(["model", "--text", "text.txt", "--out", "новая папка/out"]))
"""
WHOLE = ["layer_000.safetensors", "layer_001.safetensors", "out", "text.txt", "новая папка"]


class Faults(unittest.TestCase):
    def attempt(self, fault: str, **streams: int) -> tuple[int, str, list[str]]:
        """The exit status, standard error, and every name that is left."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "text.txt").write_text("A ferry.")
            done = subprocess.run(
                [sys.executable, "-c", PROGRAM.format(fault=fault)],
                cwd=folder,
                env={
                    **os.environ,
                    "PYTHONPATH": str(Path(capture.__file__).absolute().parent),
                    "PYTHONIOENCODING": "cp1252",
                },
                stdout=streams.get("stdout", subprocess.DEVNULL),
                stderr=streams.get("stderr", subprocess.PIPE),
            )
            names = sorted(path.name for path in Path(folder).rglob("*"))
        return done.returncode, (done.stderr or b"").decode(), names

    def test_a_path_that_the_terminal_cannot_spell_is_no_error(self) -> None:
        self.assertEqual(self.attempt("pass"), (0, "", WHOLE))

    def test_a_signal_leaves_nothing(self) -> None:
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            send = f"signal.raise_signal({stop.value})"
            for fault in (send, f"after_first_move(lambda: {send})"):
                with self.subTest(fault):
                    self.assertEqual(self.attempt(fault), (-stop, "", ["text.txt"]))

    def test_a_full_disk_leaves_nothing(self) -> None:
        limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))"
        fault = f"{limit}; after_first_move(lambda: (folder / 'more').write_bytes(b'more'))"
        status, error, names = self.attempt(fault)
        self.assertEqual((status, names), (2, ["text.txt"]))
        self.assertRegex(error, r"\Aerror: cannot write to .*: File too large\n\Z")

    def test_a_closed_pipe_keeps_the_exit_status(self) -> None:
        reader, writer = os.pipe()
        os.close(reader)
        self.addCleanup(os.close, writer)
        self.assertEqual(self.attempt("pass", stdout=writer), (0, "", WHOLE))
        refusal = "raise capture.CaptureError('no')"
        self.assertEqual(self.attempt(refusal, stderr=writer), (2, "", ["text.txt"]))

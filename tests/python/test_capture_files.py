"""What capture.py does before and after it runs a model. Needs only the standard library."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import capture


class Files(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.text = self.folder / "text.txt"
        self.text.write_text("A ferry.")

    def names(self) -> list[str]:
        return sorted(path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*"))

    def assert_refused(self, message: str, *arguments: str) -> None:
        before = self.names()
        command = [sys.executable, capture.__file__, "model", *arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        self.assertEqual(done.returncode, 2, done.stderr)
        self.assertIn(message, done.stderr)
        self.assertEqual(self.names(), before)

    def test_byte_order_marks_and_line_ends_do_not_change_the_text(self) -> None:
        clean = "café\n\n two\n"
        for start, encoding in [
            ("", "utf-8"),
            ("\ufeff", "utf-8"),
            ("\ufeff", "utf-16-le"),
            ("\ufeff", "utf-16-be"),
        ]:
            for end in ("\n", "\r\n", "\r"):
                with self.subTest(start=start, encoding=encoding, end=end):
                    self.text.write_bytes((start + clean.replace("\n", end)).encode(encoding))
                    self.assertEqual(capture.read_text(self.text), clean)

    def test_bad_texts_are_refused(self) -> None:
        for data, message in [
            (b"", "text.txt is empty"),
            (b"\xef\xbb\xbf \r\n", "text.txt is empty"),
            (b"caf\xe9", "text.txt is not UTF-8"),
            (b"GIF89a\0\0", "text.txt is not UTF-8"),
        ]:
            self.text.write_bytes(data)
            self.assert_refused(message, "--text", "text.txt", "--out", "out")
        self.assert_refused("cannot read gone.txt", "--text", "gone.txt", "--out", "out")

    def test_bad_limits_are_refused(self) -> None:
        self.assert_refused("1 or more", "--text", "text.txt", "--out", "out", "--max-tokens", "0")
        self.assert_refused("goes with --text", "--image", "a", "--out", "out", "--max-tokens", "9")

    def test_nothing_is_overwritten(self) -> None:
        (self.folder / "layer_000.safetensors").touch()
        self.assert_refused("already holds a capture", "--text", "text.txt", "--out", ".")
        self.assert_refused("is not a folder", "--text", "text.txt", "--out", "text.txt/out")

    def test_a_capture_that_finishes_first_is_kept(self) -> None:
        first = self.folder / "layer_000.safetensors"
        with self.assertRaises(capture.CaptureError), capture.staged(self.folder) as stage:
            (stage / first.name).write_text("second")
            first.write_text("first")
        self.assertEqual(first.read_text(), "first")
        self.assertEqual(self.names(), [first.name, "text.txt"])

    def test_layers_appear_only_when_all_are_written(self) -> None:
        out = self.folder / "a" / "b"
        with self.assertRaises(KeyboardInterrupt), capture.staged(out) as stage:
            (stage / "layer").touch()
            raise KeyboardInterrupt
        self.assertEqual(self.names(), ["text.txt"])
        with capture.staged(out) as stage:
            (stage / "layer").touch()
            self.assertFalse(out.exists())
        self.assertEqual(self.names(), ["a", "a/b", "a/b/layer", "text.txt"])

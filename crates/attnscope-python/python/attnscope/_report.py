"""The report, as a page and as numbers."""

from __future__ import annotations

import html
import json
import warnings
from os import PathLike
from typing import Any

from . import _native
from ._request import take_backend


class Report:
    """What was measured of a model. It shows as its page in a notebook, and prints its findings."""

    def __init__(self, measured: _native.Report) -> None:
        self._measured = measured
        #: What a user may not expect about the files that were read.
        self.notes = list(dict.fromkeys(measured.notes))

    def heads(self) -> list[dict[str, Any]]:
        """A dict for each layer and head, with the keys of `attnscope report --json`."""
        return _parse(self._measured.json_lines())

    def compare(self, before: Report) -> list[dict[str, Any]]:
        """As `heads`, with `x_before` and `x_change` beside each figure `x`."""
        lines, inputs_differ = self._measured.compare(before._measured)
        if inputs_differ:
            message = "the two reports are of different inputs, which changes the figures too"
            warnings.warn(message, stacklevel=2)
        return _parse(lines)

    def html(self) -> str:
        """The page. It needs no network."""
        return self._measured.html()

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the page. It appears only once it is complete, and replaces no file of tensors."""
        self._measured.save(path)

    def __repr__(self) -> str:
        return self._measured.text()

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and script apart from the notebook's.
        style = "width: 100%; height: 780px; border: 0; background: white"
        attributes = f'title="attnscope report" sandbox="allow-scripts" style="{style}"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.html())}"></iframe>'


def report(*captures: str | PathLike[str], **keywords: Any) -> Report:
    """Measures a folder of captures, or a file for each layer, as `attnscope report` does.

    `window` and `keep_first` describe the smaller cache. Other keywords are options of `attention`.
    """
    backend = take_backend(keywords)
    return Report(_native.Report.of_files(captures, keywords, backend))


def _parse(lines: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in lines.split("\n")]

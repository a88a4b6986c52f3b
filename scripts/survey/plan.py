"""Turns the workloads into steps for one binary and adapter."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from comparison import ours
from comparison.case import Case
from comparison.ours import Skipped
from comparison.peer import Timing, require_plain
from comparison.peers import PEERS
from comparison.process import Failure, TimedOut, run

from .device import Device
from .step import Figures, NotYet, Status, Step
from .workloads import BF16_CASE, CASES, DTYPES, PAIRS, SWEEPS, has_matrix_kernel, uses_matrices

EXIT_BAD_INPUT = 2


class Plan:
    def __init__(self, binary: Path, device: Device, *, small: bool) -> None:
        self._binary = binary
        self._device = device
        self._small = small
        self._slow_peers: set[tuple[str, str]] = set()
        # Matrix kernels go last, since a crash there may leave the driver in a bad way.
        self._validations = {
            kernel: Step({"kernel": kernel}, partial(self._validate, kernel))
            for kernel in sorted(device.kernels, key=uses_matrices)
        }
        self._cases = self._case_steps()
        peers = [name for name, peer in PEERS.items() if peer.is_installed()]
        self.absent_peers = [name for name in PEERS if name not in peers]
        self.sections = {
            "validation": list(self._validations.values()),
            "cases": self._cases,
            "serving": [Step({"pair": pair}, partial(self._bench_pair, pair)) for pair in PAIRS],
            "tiles": self._tile_steps(),
            "peers": self._peer_steps(peers),
        }

    def _case_steps(self) -> list[Step]:
        matrices = list(filter(uses_matrices, self._device.kernels))
        steps = []
        for case in CASES:
            for dtype in [*DTYPES, *(["bf16"] if case == BF16_CASE else [])]:
                subject = {"case": case, "dtype": dtype, "flags": ""}
                # A software driver's defaults never use them.
                uses = dtype != "f32" and has_matrix_kernel(case) and not self._device.software
                needs = matrices if uses else []
                steps.append(Step(subject, partial(self._bench_default, case, dtype, needs)))
                if needs and dtype == "f16":
                    action = partial(self._bench, case, dtype, ["--no-matrices"])
                    steps.append(Step({**subject, "flags": "--no-matrices"}, action))
        return steps

    def _tile_steps(self) -> list[Step]:
        return [
            Step(
                {"case": sweep.case, "dtype": sweep.dtype, "tile": f"{sweep.kernel}/{size}"},
                partial(self._bench_tile, sweep.case, sweep.dtype, sweep.kernel, size),
            )
            for sweep in SWEEPS
            if sweep.kernel in self._device.kernels
            and (self._device.software or not sweep.software_only)
            for size in sweep.sizes
        ]

    def _peer_steps(self, peers: Sequence[str]) -> list[Step]:
        return [
            Step(
                {"case": step.subject["case"], "dtype": step.subject["dtype"], "peer": name},
                partial(self._race, name, step),
            )
            for step in self._cases
            if not step.subject["flags"] and step.subject["dtype"] in DTYPES
            for name in peers
        ]

    def _validate(self, kernel: str, limit: float) -> Figures:
        run([self._binary, "validate", "--kernel", kernel], quiet=True, timeout=limit)
        return {}

    def _require_valid(self, kernel: str) -> None:
        status = self._validations[kernel].status
        if status.is_fault:
            raise Skipped(f"{kernel} did not validate")

    def _bench(self, case: str, dtype: str, extra: Sequence[str], limit: float) -> Figures:
        shape = [*CASES[case].split(), "--runs", "3"] if self._small else []
        flags = ["--backend", "gpu", "--case", case, "--dtype", dtype, *shape, *extra]
        return {"bench": ours.bench(self._binary, flags, os.environ, limit).line}

    def _bench_default(self, case: str, dtype: str, needs: Sequence[str], limit: float) -> Figures:
        for kernel in needs:
            self._require_valid(kernel)
        return self._bench(case, dtype, [], limit)

    def _bench_pair(self, pair: str, limit: float) -> Figures:
        flags = ["--backend", "gpu"]
        if self._small:
            flags += [*PAIRS[pair].split(), "--runs", "3"]
        kernels = filter(uses_matrices, self._validations)
        if any(self._validations[kernel].status.is_fault for kernel in kernels):
            flags.append("--no-matrices")
        return {"bench": ours.bench_pair(self._binary, pair, flags, os.environ, limit)}

    def _bench_tile(self, case: str, dtype: str, kernel: str, size: int, limit: float) -> Figures:
        self._require_valid(kernel)
        try:
            return self._bench(case, dtype, ["--kernel", f"{kernel}/{size}"], limit)
        except Failure as failure:
            if failure.status == EXIT_BAD_INPUT and "`kernel`" in failure.stderr:
                raise Skipped(f"does not fit: {failure.stderr}") from None
            raise

    def _race(self, peer: str, ours_step: Step, limit: float) -> Figures:
        """Times a peer on the shape that ours reported, against our faster run of it."""
        if ours_step.status is Status.LEFT_OUT:
            raise NotYet("no time was left for attnscope's run")
        if ours_step.status is not Status.OK:
            raise Skipped("attnscope's own run gave no result")
        case = Case.from_report(ours_step.figures["bench"])
        require_plain(case)
        ms, note = self._measure_peer(peer, case, limit)
        lines = [step.figures["bench"] for step in self._cases if step.status is Status.OK]
        rivals = [x for x in lines if (x["case"], x["dtype"]) == (case.case, case.dtype)]
        best = min(rivals, key=lambda line: line["median_ms"])
        against = {"against": best["kernel"], "ratio": ms / best["median_ms"]}
        return {"median_ms": ms, **against, "note": note}

    def _measure_peer(self, peer: str, case: Case, limit: float) -> Timing:
        """A peer that autotunes can take minutes a case, and must not starve the others."""
        if (peer, case.dtype) in self._slow_peers:
            raise Skipped(f"it ran out of time on an earlier {case.dtype} case")
        try:
            return PEERS[peer].measure(case, os.environ, limit)
        except TimedOut:
            self._slow_peers.add((peer, case.dtype))
            raise Skipped(f"it gave no time within {limit:.0f} s") from None

"""What each SM did during a fused call, for Perfetto."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch

from megamoe import _native
from megamoe._call.checks import check_buffer
from megamoe._runtime.checks import check_range
from megamoe.buffer import SymmBuffer


class Span(NamedTuple):
    block: int
    track: str
    activity: str
    tile: int
    start_us: float
    end_us: float


class Timeline:
    def __init__(self, buffer: SymmBuffer, marks_per_track: int) -> None:
        # A mark is two 64-bit words: csrc/core/timeline.h.
        shape = (buffer.num_sms, len(_native.TRACK_NAMES), marks_per_track, 2)
        self.marks = torch.zeros(shape, dtype=torch.int64, device=buffer.device)

    def spans(self) -> list[Span]:
        """The last recorded call, with times from its start. Waits for the device."""
        torch.cuda.synchronize(self.marks.device)
        marks = self.marks.cpu()
        first_times = marks[:, :, 0, 0]
        if not first_times.any():
            raise RuntimeError("the timeline is empty; make a fused call on the buffer within record_timeline")
        origin = int(first_times[first_times > 0].min())  # SMs that a relay or another rank took have none.
        # An earlier call may have left more marks than the last one wrote.
        counts = (marks[..., 0] >= origin).sum(2)
        if counts.max() == marks.shape[2]:
            raise RuntimeError(f"marks_per_track is {marks.shape[2]} and a track filled up; record again with more")
        spans = []
        for block, tracks in enumerate(marks):
            for name, track, count in zip(_native.TRACK_NAMES, tracks, counts[block].tolist(), strict=True):
                for (start, word), (end, _) in pairwise(track[:count].tolist()):
                    if activity := _native.ACTIVITY_NAMES[word & 0xFFFFFFFF]:
                        spans.append(
                            Span(block, name, activity, word >> 32, (start - origin) / 1e3, (end - origin) / 1e3)
                        )
        return spans

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes Chrome trace JSON, with a process for each SM and a thread for each role."""
        Path(path).write_text(json.dumps({"traceEvents": trace_events(self.spans())}))


def trace_events(spans: list[Span]) -> list[dict[str, object]]:
    tracks = _native.TRACK_NAMES

    def place(block: int, track: str) -> dict[str, int]:
        # Perfetto wants thread ids that are unique across processes, and reserves 0.
        return {"pid": block + 1, "tid": (block + 1) * len(tracks) + tracks.index(track)}

    events: list[dict[str, object]] = []
    for block in sorted({span.block for span in spans}):
        events.append({"ph": "M", "name": "process_name", "pid": block + 1, "args": {"name": f"SM {block:03}"}})
        events += [
            {"ph": "M", "name": "thread_name", "args": {"name": track}, **place(block, track)} for track in tracks
        ]
    for block, track, activity, tile, start, end in spans:
        times = {"ts": start, "dur": round(end - start, 3)}
        events.append({"ph": "X", "name": activity, "args": {"tile": tile}, **times, **place(block, track)})
    return events


@contextmanager
def record_timeline(buffer: SymmBuffer, marks_per_track: int = 4096) -> Iterator[Timeline]:
    """Within this block, fused calls on `buffer` run a build of the kernel that records what it does."""
    check_buffer(buffer)
    if buffer.device.type != "cuda":
        raise ValueError(f"buffer is on {buffer.device}, and only the GPU kernel records a timeline; use a GPU buffer")
    marks_per_track = check_range("marks_per_track", marks_per_track, 2, 1 << 20)
    timeline, previous = Timeline(buffer, marks_per_track), buffer.workspace.timeline
    buffer.workspace.timeline = _native.Timeline(timeline.marks.data_ptr(), marks_per_track)
    try:
        yield timeline
    finally:
        buffer.workspace.timeline = previous

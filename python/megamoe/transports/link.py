"""All-to-all over a process group, with a limit on every wait."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from megamoe._runtime.devices import backend_for
from megamoe._runtime.groups import backend_of
from megamoe._runtime.waiting import release_after_calls
from megamoe.failures import START_AGAIN, CallFailedError

Arrival = Callable[[], torch.Tensor]  # Waits for what was received: on the stream with NCCL, else on the host.

_POLL_INTERVAL_S = 0.05
_BEGUN, _ENDED, _ABORTED = range(3)


class Link:
    """Over gloo, which moves all data through the host. With no group, a rank receives what it sends."""

    is_on_stream = False

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device, timeout_s: float) -> None:
        self.group, self.device, self.timeout_s = group, device, timeout_s
        self.rank = group.rank() if group else 0
        self.failure: str | None = None
        self._limit = timedelta(seconds=max(timeout_s, 1e-3))  # To PyTorch, 0 ms is no limit.

    def start(self, sent: torch.Tensor, sends: Sequence[int] = (), receives: Sequence[int] = ()) -> Arrival:
        """Splits rows among the ranks by these counts, or equally."""
        if self.group is None:
            return sent.clone
        work, received = self._post(self.group, sent.cpu(), sends, receives)

        def arrival() -> torch.Tensor:
            try:
                work.wait(self._limit)
            except RuntimeError as error:
                raise self._lost(error) from error
            return received.to(self.device)

        return arrival

    def connect(self) -> None:
        """Every rank calls this once, before any other exchange."""

    def _post(
        self, group: dist.ProcessGroup, sent: torch.Tensor, sends: Sequence[int], receives: Sequence[int]
    ) -> tuple[dist.Work, torch.Tensor]:
        with torch.inference_mode(False):  # Gloo's threads cannot write tensors made in that mode.
            received = sent.new_empty((sum(receives) if receives else len(sent), *sent.shape[1:]))
        options = torch._C._distributed_c10d.AllToAllOptions()
        options.timeout = self._limit
        return group.alltoall_base(received, sent, list(receives), list(sends), options), received

    def _lost(self, error: Exception) -> CallFailedError:
        return self.fail(f"lost a peer in an all-to-all ({str(error).splitlines()[0]})")

    def fail(self, what: str) -> CallFailedError:
        self.failure = self.failure or (
            f"rank {self.rank} {what}. Check that every rank is alive and makes the same calls in the same order, or "
            f"raise timeout_s ({self.timeout_s:g}); {START_AGAIN}, on a new process group"
        )
        return CallFailedError(self.failure)

    def check(self) -> None:
        if self.failure:
            raise CallFailedError(self.failure)

    @contextmanager
    def call(self, y: torch.Tensor) -> Iterator[None]:
        """Surrounds a call, whose output is NaN if it fails. One that is cut short leaves the ranks out of step."""
        try:
            yield
        except BaseException as error:
            self.fail(f"left a call halfway, on {type(error).__name__}")
            y.fill_(torch.nan)
            raise

    def close(self) -> None:
        self.group = None


class StreamLink(Link):
    """Over NCCL, whose kernels wait for a peer without a limit, and which PyTorch does not watch in a graph.

    So the stream counts in host memory the exchanges that it begins and ends, and a thread aborts the group when one
    stays open for too long.
    """

    is_on_stream = True

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout_s: float) -> None:
        super().__init__(group, device, timeout_s)
        self._words = torch.zeros(3, dtype=torch.int32, device="cpu", pin_memory=True)
        self._addresses = [word.data_ptr() for word in self._words]
        self._closed = threading.Event()

    def connect(self) -> None:
        """NCCL connects ranks at their first exchange, which takes seconds and cannot be captured."""
        assert self.group is not None
        self._post(self.group, torch.zeros(self.group.size(), device=self.device), (), ())[0].wait()
        torch.cuda.synchronize(self.device)
        threading.Thread(target=self._watch, args=(self.group,), name="megamoe watchdog", daemon=True).start()

    def start(self, sent: torch.Tensor, sends: Sequence[int] = (), receives: Sequence[int] = ()) -> Arrival:
        assert self.group is not None
        self.check()
        self._count(_BEGUN)
        try:
            work, received = self._post(self.group, sent, sends, receives)
        except dist.DistError as error:
            raise self._lost(error) from error

        def arrival() -> torch.Tensor:
            work.wait()
            self._count(_ENDED)
            return received

        return arrival

    def _count(self, which: int) -> None:
        backend_for(self.device).count(self._addresses[which])

    def _watch(self, group: dist.ProcessGroup) -> None:
        words = self._words.numpy()
        last, since = words.tolist(), time.monotonic()
        while not self._closed.wait(_POLL_INTERVAL_S):
            now = words.tolist()
            if now != last or now[_BEGUN] == now[_ENDED]:
                last, since = now, time.monotonic()
            elif time.monotonic() - since > self.timeout_s:
                self.fail("ran out of time waiting for a peer in an all-to-all, and aborted the process group")
                words[_ABORTED] = 1
                with suppress(RuntimeError):
                    group.abort()
                return

    @contextmanager
    def call(self, y: torch.Tensor) -> Iterator[None]:
        with super().call(y):
            yield
            backend_for(self.device).fill_nan_if(self._addresses[_ABORTED], y.data_ptr(), y.numel())

    def close(self) -> None:
        if not self._closed.is_set():
            release_after_calls(self._closed.set, self.device)  # Only the watchdog bounds that wait.
        super().close()


def make_link(group: dist.ProcessGroup | None, device: torch.device, timeout_s: float) -> Link:
    if group is not None and device.type == "cuda" and backend_of(group, "cuda") == "nccl":
        return StreamLink(group, device, timeout_s)
    return Link(group if group and group.size() > 1 else None, device, timeout_s)

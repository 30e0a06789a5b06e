"""One writer at a time for a folder. A writer that is killed leaves nothing that needs clearing by hand."""

from __future__ import annotations

import _thread
import json
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import psutil

from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import console, s3, storage

FILE = ".lock"
# On S3 a holder renews its lease this often, and one that stays unchanged for this long is taken over.
RENEW_SECONDS, EXPIRY_SECONDS = 3.0, 30.0
CONFLICTS = {"PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"}


def held(folder: str, wait: bool = False) -> AbstractContextManager[None]:
    """While another process has it, this refuses, or with `wait` waits."""
    return _S3Lease(folder, wait).held() if s3.is_s3(folder) else _local(folder, wait)


def _busy(folder: str, wait: bool) -> None:
    if not wait:
        raise BFDetError(f"another run is using {folder}: wait for it to end, or set another output")
    console.say(f"waiting for another run, which is making {folder}")


@contextmanager
def _local(folder: str, wait: bool) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(Path(storage.resolve(folder)[1], FILE), thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _busy(folder, wait)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class _S3Lease:
    """Conditional writes decide between rivals. Expiry is timed by the one who waits, so no clocks are compared."""

    def __init__(self, folder: str, wait: bool) -> None:
        self.folder, self.wait, self.store = folder, wait, s3.client(s3.ATTEMPTS)
        self.object = dict(zip(("Bucket", "Key"), s3.split(f"{folder}/{FILE}"), strict=True))
        self.owner = {"token": uuid.uuid4().hex, "machine": _machine(), "process": os.getpid()}
        self.released, self.lost = threading.Event(), False

    @contextmanager
    def held(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            self._acquire()
        except ClientError as error:  # Only the code is shown: S3's message can repeat the access key.
            code = error.response["Error"]["Code"]
            raise BFDetError(f"cannot lock {self.folder}, which takes conditional writes: {code}") from None
        except BotoCoreError as error:
            raise BFDetError(f"cannot lock {self.folder}: {one_line(error)}") from None
        self.store = s3.client()  # Taking the lock waits an outage out. A renewal must not, or it would come late.
        renewer = threading.Thread(target=self._renew, daemon=True)
        try:
            with _interrupting_signal() as self.interrupt:
                renewer.start()
                yield
        except KeyboardInterrupt:
            if not self.lost:
                raise
        finally:
            self.released.set()
            renewer.join()
            with _ignoring_outage():
                if self._read()[1].get("token") == self.owner["token"]:
                    self.store.delete_object(**self.object)
        if self.lost:  # Also if the interrupt went astray.
            raise BFDetError(f"another run has taken {self.folder} over, while this one was cut off")

    def _acquire(self) -> None:
        seen, since, told = None, 0.0, False
        while True:
            tag, holder = self._read()
            if holder.get("token") == self.owner["token"]:  # A write that was retried can seem to have lost.
                return
            is_near = holder.get("machine") == self.owner["machine"]
            is_gone = is_near and not _is_running(holder["process"])
            if tag is None or is_gone or (tag == seen and time.monotonic() > since + EXPIRY_SECONDS):
                self._write(tag)
                continue
            if not told and (is_near or seen not in (None, tag)):
                _busy(self.folder, self.wait)
                told = True
            elif seen is None:
                console.say(
                    f"{self.folder} is locked; it is taken over if its run stays silent for {EXPIRY_SECONDS:.0f} s"
                )
            if tag != seen:
                seen, since = tag, time.monotonic()
            time.sleep(RENEW_SECONDS / 3)

    def _renew(self) -> None:
        while not self.released.wait(RENEW_SECONDS):
            with _ignoring_outage():
                tag, holder = self._read()
                # With no lock at all, the run that took over has ended already.
                if holder.get("token") != self.owner["token"]:
                    self.lost = True
                    _thread.interrupt_main(self.interrupt)
                    return
                self._write(tag)

    def _read(self) -> tuple[str | None, dict]:
        try:
            found = self.store.get_object(**self.object)
        except self.store.exceptions.NoSuchKey:
            return None, {}
        return found["ETag"], json.loads(found["Body"].read())

    def _write(self, tag: str | None) -> None:
        body = json.dumps({"format_version": storage.FORMAT_VERSION, **self.owner, "beat": time.time_ns()})
        try:
            self.store.put_object(**self.object, Body=body, **({"IfMatch": tag} if tag else {"IfNoneMatch": "*"}))
        except self.store.exceptions.ClientError as error:
            if error.response["Error"]["Code"] not in CONFLICTS:
                raise


@contextmanager
def _interrupting_signal() -> Iterator[signal.Signals]:
    """One that raises KeyboardInterrupt. SIGINT may not: a script's background job ignores it."""
    interrupts = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if interrupts or threading.current_thread() is not threading.main_thread():
        yield signal.SIGINT
        return
    before = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    try:
        yield signal.SIGUSR2
    finally:
        signal.signal(signal.SIGUSR2, before)


def _ignoring_outage() -> AbstractContextManager[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    return suppress(BotoCoreError, ClientError)


def _machine() -> str:
    """Where a process id means the same. Containers can share a host name, but not their first process."""
    return storage.fingerprint(socket.gethostname(), uuid.getnode(), round(psutil.Process(1).create_time()))


def _is_running(process: int) -> bool:
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

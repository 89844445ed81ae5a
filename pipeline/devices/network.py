"""TCP connections, with each kind of failure told apart."""

import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

from .device import Device, UnreachableError

T = TypeVar("T")

_PAUSES_S = (0.2, 0.8)
_LONGEST_ATTEMPT_S = 10


def retrying(device: Device, attempt: Callable[[float], T]) -> T:
    """Tries up to three times within the device's deadline. `attempt` is given the seconds that it has."""
    deadline = time.monotonic() + device.step_s
    for pause in _PAUSES_S:
        try:
            return attempt(deadline - time.monotonic())
        except UnreachableError:
            if time.monotonic() + 2 * pause > deadline:
                raise
            time.sleep(pause)
    return attempt(deadline - time.monotonic())


def dial(device: Device, host: str, port: int, seconds: float) -> socket.socket:
    seconds = min(seconds, _LONGEST_ATTEMPT_S)
    try:
        link = _connect(host, port, seconds)
    except (socket.gaierror, UnicodeError):
        fault = f"cannot resolve the name {host}\n  Check its spelling, and DNS."
    except ConnectionRefusedError:
        fault = f"{host} refused the connection to port {port}\n  Check the port, and that its server runs."
    except TimeoutError:
        fault = f"the connection to {host} port {port} timed out\n  Check that it is on, and any firewall."
    except OSError as error:
        fault = f"cannot reach {host} port {port}: {error.strerror}\n  Check that it is on, and the network."
    else:
        link.settimeout(None)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return link
    raise UnreachableError(f"{device.name}: {fault}")


def _connect(host: str, port: int, seconds: float) -> socket.socket:
    """In a thread, since a socket's time-out does not cover the look-up of the name."""
    outcome: Future[socket.socket] = Future()

    def attempt() -> None:
        try:
            # Half, so that a second address gets its turn.
            outcome.set_result(socket.create_connection((host, port), seconds / 2))
        except (OSError, ValueError) as error:
            outcome.set_exception(error)

    Thread(target=attempt, daemon=True).start()
    return outcome.result(seconds)

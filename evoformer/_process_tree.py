"""Lets a process learn at exit that one below it, such as a rank or a worker, spoke for the job.

The listener's name passes down in the environment. It is an abstract socket's, so a killed job
leaves no file. `evoformer run` loads this as Python starts, hence `_socket` and not `socket`.
"""

import _socket
import os

VARIABLE = "_EVOFORMER_LISTENERS"

_listeners: "dict[int, _socket.socket]" = {}  # by process, since a fork inherits its parent's
_spoken_for: set[int] = set()


class _Socket(_socket.socket):
    def __del__(self) -> None:
        """A listener lasts until exit, where Python would warn of it after the job's last line."""
        self.close()


def listen() -> None:
    pid = os.getpid()
    if pid in _listeners:
        return
    name = f"evoformer-{pid}-{os.urandom(8).hex()}"
    try:
        listener = _open()
        listener.bind(f"\0{name}")
    except OSError:  # a job must run where sockets are forbidden
        return
    _listeners[pid] = listener
    os.environ[VARIABLE] = " ".join([*_names_above(), name])


def is_outermost() -> bool:
    return not _names_above()


def speak_for_the_job() -> None:
    """This process has something to report, so those above it need not report that they idled."""
    if os.getpid() in _spoken_for:
        return
    _spoken_for.add(os.getpid())
    for name in _names_above():
        try:
            sender = _open()
            try:
                sender.sendto(b"!", f"\0{name}")
            finally:
                sender.close()
        except OSError:  # it has ended, is on another node, or has been told often enough
            continue


def is_spoken_for() -> bool:
    return os.getpid() in _spoken_for or is_spoken_below()


def is_spoken_below() -> bool:
    try:
        return bool(_listeners[os.getpid()].recv(1, _socket.MSG_PEEK))
    except (KeyError, OSError):
        return False


def _names_above() -> list[str]:
    """A program that was started by exec inherits a name with its own process's number."""
    own = f"evoformer-{os.getpid()}-"
    return [name for name in os.environ.get(VARIABLE, "").split() if not name.startswith(own)]


def _open() -> _socket.socket:
    return _Socket(_socket.AF_UNIX, _socket.SOCK_DGRAM | _socket.SOCK_NONBLOCK)

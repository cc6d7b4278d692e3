"""Loopback ports for the servers that tests start."""

import socket
from contextlib import ExitStack

from hffsl.utils.environment import LOOPBACK


def find_free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0

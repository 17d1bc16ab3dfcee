"""Clusters of software RDMA hosts, and faults in them, for tests.

Everything here runs the `ferrule` command, which has the rules.
"""

from ._cluster import Cluster, Host, wait_for
from ._command import CommandFailed, Error, UsageError, find_command
from ._faults import Process, Target

__all__ = [
    "Cluster",
    "CommandFailed",
    "Error",
    "Host",
    "Process",
    "Target",
    "UsageError",
    "find_command",
    "wait_for",
]

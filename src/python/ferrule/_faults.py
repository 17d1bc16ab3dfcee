"""The faults that a process, a host and a whole cluster all take."""

from __future__ import annotations

import os

from ._command import call, options


class Target:
    """Where faults strike. Each is in force when its method returns.

    A `qp` is a number, "all" or "next". A `device` is a name such as "ferrule0", and without one
    every device is meant.
    """

    def __init__(self, name: str, folder: str | None) -> None:
        self.name = name
        self._folder = folder

    def __repr__(self) -> str:
        return f"<ferrule.{type(self).__name__} {self.name}>"

    def _fault(self, fault: str, *words: str, **values: object) -> None:
        given = options({"cluster": self._folder, **values})
        call("fault", fault, *given, "--", self.name, *words)

    def port_down(self, *, device: str | None = None) -> None:
        """Takes the port down: IBV_EVENT_PORT_ERR, and no packet passes."""
        self._fault("port-down", device=device)

    def port_up(self, *, device: str | None = None) -> None:
        """Undoes `port_down`."""
        self._fault("port-up", device=device)

    def set_packet_faults(
        self,
        *,
        drop: float | str | None = None,
        duplicate: float | str | None = None,
        reorder: float | str | None = None,
        corrupt: float | str | None = None,
        ecn: float | str | None = None,
        delay: float | str | None = None,
        seed: int | None = None,
        qp: int | str | None = None,
        device: str | None = None,
    ) -> None:
        """From now on the packets that it sends meet these faults, and no others.

        A rate is 0.05 or "5%". A delay is in seconds, or "5ms", or "1ms-10ms".
        """
        self._fault(
            "packets",
            drop=drop,
            duplicate=duplicate,
            reorder=reorder,
            corrupt=corrupt,
            ecn=ecn,
            delay=f"{delay:.9f}s" if isinstance(delay, (int, float)) else delay,
            seed=seed,
            qp=qp,
            device=device,
        )

    def fail_qp(
        self, qp: int | str, *, request: int | None = None, device: str | None = None
    ) -> None:
        """Moves a QP to the error state: at once, or at its Nth `request` from now."""
        self._fault("qp", str(qp), request=request, device=device)

    def fail_request(
        self, qp: int | str, request: int, status: int | str, *, device: str | None = None
    ) -> None:
        """Ends a QP's Nth request from now with a status such as "RETRY_EXC_ERR"."""
        self._fault("qp", str(qp), request=request, status=status, device=device)

    def lose_request(self, qp: int | str, request: int, *, device: str | None = None) -> None:
        """Loses a QP's Nth request from now on its way, once."""
        self._fault("qp", str(qp), lose=request, device=device)

    def clear_faults(self) -> None:
        """Undoes these methods, but for the QPs that have failed."""
        self._fault("clear")


class Process(Target):
    """A process that has a device open, by default this one.

    `cluster` is the folder of the cluster that it runs in, if that is not the one around us.
    """

    def __init__(self, pid: int | None = None, *, cluster: str | None = None) -> None:
        self.pid = os.getpid() if pid is None else pid
        super().__init__(str(self.pid), cluster)

"""What is compared with what, and the ratio that we aim for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from measures import MIB, Network, Tools

Measure = Callable[[], float]
# The units in which less is better, and how they are printed.
COSTS = {"us": "µs", "ns": "ns", "instructions": "instructions"}
# What perftest can do in place of plain RC, with its option for it.
OTHER_WAYS = [("XRC", "-c XRC"), ("on demand", "--odp")]
BY_RING = "--single-copy off"
SMALL_BUFFER = "--socket-buffer 212992"


@dataclass(frozen=True)
class Row:
    path: str
    name: str
    unit: str
    ours: Measure
    peer_name: str
    peer: Measure
    # An upper bound for latencies and a lower one for the rest; None if it is only for reference.
    target: float | None
    # The same for a program of bare.c, and its own peer if that is another.
    bare: Measure | None = None
    bare_peer: Measure | None = None
    # The target is for each round, and not for their median.
    is_strict: bool = False


def shared_memory(tools: Tools) -> Iterator[Row]:
    row, perftest = partial(Row, "shm"), partial(tools.perftest, "auto")
    rc, ru = (partial(tools.instructions, kind) for kind in ("rc", "ru"))
    yield row("RC send 8 B, counted", "instructions", rc, "budget", lambda: 2000, 1)
    yield row("RU send 8 B, counted", "instructions", ru, "RC", rc, 1.3)
    send = partial(perftest, "send_lat", 8, 50000)
    ucx = partial(tools.ucx, "posix", "tag_lat", 8, 100000)
    yield row("ib_send_lat 8 B", "us", send, "UCX posix", ucx, 2.5)
    for name, option in OTHER_WAYS:
        yield row(f"ib_send_lat 8 B, {name}", "us", partial(send, option), "RC", send, None)
    libfabric = partial(tools.libfabric, "shm", 8, 100000)
    yield row("ib_send_lat 8 B", "us", send, "libfabric shm", libfabric, 1)
    write, floor = partial(perftest, "write_lat", 8, 50000), "cross-memory-lat"
    yield row("ib_write_lat 8 B", "us", write, floor, partial(tools.floor, floor), 1.5)
    events, floor = partial(perftest, "send_lat", 8, 3000, "-e"), "wake-lat"
    yield row("ib_send_lat 8 B, events", "us", events, floor, partial(tools.floor, floor), 1.5)
    # About as long as the bare program runs, since the first copies are slower than the rest.
    ucx = partial(tools.ucx, "posix,cma", "tag_bw", MIB, 5000)
    bare, unpinned = partial(tools.bare, "shm-bw"), replace(tools, pins=False)
    unpinned_ucx = partial(unpinned.ucx, "posix,cma", "tag_bw", MIB, 4000)
    for test in ("write_bw", "read_bw", "send_bw"):
        ours = partial(perftest, test, MIB, 5000)
        yield row(
            f"ib_{test} 1 MiB", "GB/s", ours, "UCX posix,cma", ucx, 0.95, bare, is_strict=True
        )
        name = f"ib_{test} 1 MiB, two threads"
        shared = partial(unpinned.perftest, "auto", test, MIB, 4000)
        yield row(name, "GB/s", shared, "UCX posix,cma", unpinned_ucx, None)
        by_ring = partial(ours, options=BY_RING)
        yield row(f"ib_{test} 1 MiB, by the ring", "GB/s", by_ring, "one copy", ours, None)
    write = partial(perftest, "write_bw", MIB, 5000)
    for name, option in OTHER_WAYS:
        yield row(f"ib_write_bw 1 MiB, {name}", "GB/s", partial(write, option), "RC", write, None)
    for way, options in (("", ""), (", by the ring", BY_RING)):
        writes = partial(tools.many_to_one, "auto", options, 1, 1, 1024)
        fresh = partial(writes, is_fresh=True)
        yield row(f"Write 1 MiB, just written{way}", "GB/s", fresh, "unchanged", writes, None)
    ours = partial(perftest, "write_bw", 8, 2000000)
    ucx = partial(tools.ucx, "posix", "tag_bw", 8, 2000000)
    yield row("ib_write_bw 8 B", "M/s", ours, "UCX posix", ucx, 0.5)
    for kind in ("rc", "ru"):
        among = partial(tools.in_crowd, "auto", kind)
        name = f"{kind.upper()} send to itself, among 10,000 QPs and MRs"
        yield row(name, "us", partial(among, 10000), "alone", partial(among, 1), 1.2)


def sockets(tools: Tools, link: str, veth: Network) -> Iterator[Row]:
    row, perftest = partial(Row, link), partial(tools.perftest, link)
    send = partial(perftest, "send_lat", 8, 20000)
    floor, bare = partial(tools.floor, "udp-lat"), partial(tools.bare, f"{link}-lat")
    yield row("ib_send_lat 8 B", "us", send, "udp-lat", floor, 2.2, bare)
    write, floor = partial(perftest, "write_bw", MIB, 1000), partial(tools.floor, "udp-gso-bw")
    bare = partial(tools.bare, f"{link}-bw")
    yield row("ib_write_bw 1 MiB", "GB/s", write, "udp-gso-bw", floor, 0.8, bare)
    across = partial(write, network=veth)
    yield row("ib_write_bw 1 MiB, veth", "GB/s", across, "udp-gso-bw", floor, None)
    ours = partial(perftest, "write_bw", 8, 500000)
    ucx = partial(tools.ucx, "tcp", "tag_bw", 8, 50000)
    yield row("ib_write_bw 8 B", "M/s", ours, "UCX tcp", ucx, 3)
    reads = partial(perftest, "read_bw", 8, 200000)
    yield row("ib_read_bw 8 B", "M/s", reads, "UCX tcp", ucx, None)
    ru_reads = partial(tools.ru, link, "read_bw", 8, 200000)
    yield row("RU read 8 B", "M/s", ru_reads, "RC", reads, None)
    lossless = partial(tools.ru, link, "write_bw", MIB, 500)
    lossy = partial(lossless, options="--drop 1% --seed 1")
    yield row("RU write 1 MiB, 1% loss", "GB/s", lossy, "no loss", lossless, 0.7)
    if link == "udp":
        ucx = partial(tools.ucx, "tcp", "tag_lat", 8, 10000)
        yield row("ib_send_lat 8 B", "us", send, "UCX tcp", ucx, None)
        for provider, count in (("tcp", 200), ("udp;ofi_rxd", 20)):
            name, peer = f"libfabric {provider}", partial(tools.libfabric, provider)
            yield row("ib_send_lat 8 B", "us", send, name, partial(peer, 8, 5000), None)
            yield row("ib_write_bw 1 MiB", "GB/s", write, name, partial(peer, MIB, count), None)


def every_link(tools: Tools, path: str, link: str) -> Iterator[Row]:
    row = partial(Row, path)
    for name, unit, test, count, target in (
        ("RU send latency 8 B", "us", "lat", 200000 if path == "shm" else 20000, 1.3),
        ("RU write 8 B", "M/s", "rate", 2000000 if path == "shm" else 500000, 0.7),
    ):
        ru, rc = (partial(tools.pair, link, kind, test, count) for kind in ("ru", "rc"))
        yield row(name, unit, ru, "RC", rc, target)
    ru, rc = (partial(tool, link, "write_bw", MIB, 1000) for tool in (tools.ru, tools.perftest))
    yield row("RU write 1 MiB", "GB/s", ru, "RC", rc, 0.8)
    key, latency = f"--uet-key {tools.key_file()}", partial(tools.pair, link, "ru", "lat", 20000)
    # Plain messages on shared memory are no packets, and so no peer to hold these to.
    least = None if path == "shm" else 0.6
    yield row("RU write 1 MiB, encrypted", "GB/s", partial(ru, key), "plain", ru, least)
    yield row("RU send latency 8 B, encrypted", "us", partial(latency, key), "plain", latency, None)
    incast = partial(tools.many_to_one, link, SMALL_BUFFER)
    one = partial(incast, 1, 1, 2048)
    yield row("1000 QPs", "GB/s", partial(incast, 1, 1000, 1000), "one QP", one, 0.7)
    many = partial(incast, 16, 1, 128)
    bare_many, bare_one = (partial(tools.bare, f"{path}-{senders}-bw") for senders in (16, 1))
    yield row("16 senders to one", "GB/s", many, "one QP", one, 0.7, bare_many, bare_one)


def collectives(tools: Tools, path: str, link: str, target: float) -> Iterator[Row]:
    """More ranks than cores. `target` is for the allreduce of 8 ranks."""
    for name, collective, ranks, count, bound in (
        ("allreduce", "allreduce", 4, 2000, None),
        ("allreduce", "allreduce", 8, 1000, target),
        ("allreduce", "allreduce", 16, 300, None),
        ("allreduce", "allreduce", 32, 100, None),
        ("all-to-all 64 KiB", "all-to-all", 8, 50, 1 if path == "shm" else None),
    ):
        ours = partial(tools.mpi_over_verbs, link, collective, ranks, count)
        tcp = partial(tools.mpi_over_tcp, collective, ranks, count)
        yield Row(path, f"MPI {name}, {ranks} ranks", "us", ours, "UCX tcp", tcp, bound)


def waiting(tools: Tools, path: str, link: str) -> Iterator[Row]:
    """Programs that poll with many threads, or that stop polling to watch their memory."""
    row, cost = partial(Row, path), partial(tools.unpinned, link, "pollers")
    for threads in (2, 16, 64, 256):
        name = f"CPU for a 4 KiB read, {threads} polling threads"
        yield row(name, "us", partial(cost, threads), "one thread", partial(cost, 1), None)
    write, floor = partial(tools.unpinned, link, "watcher", 60), partial(tools.floor, "wake-lat")
    yield row("Write to a peer that watches memory", "us", write, "wake-lat", floor, None)


def checking(tools: Tools, path: str, link: str) -> Iterator[Row]:
    """Each program with every rule of `ferrule check`, and without."""

    def row(name: str, unit: str, measure: Callable[..., float]) -> Row:
        checked, target = partial(measure, options="--check"), 3 if unit in COSTS else 0.33
        return Row(path, f"{name}, checked", unit, checked, "unchecked", measure, target)

    many = 1000000 if path == "shm" else 200000
    for test, unit, size, count in (
        ("send_lat", "us", 8, many // 10),
        ("write_lat", "us", 8, many // 10),
        ("send_bw", "M/s", 8, many),
        ("write_bw", "M/s", 8, many),
        ("read_bw", "M/s", 8, many // 2),
        ("write_bw", "GB/s", 4096, many // 5),
        ("write_bw", "GB/s", MIB, 2000),
        ("read_bw", "GB/s", MIB, 2000),
    ):
        name = f"ib_{test} {'1 MiB' if size == MIB else f'{size} B'}"
        yield row(name, unit, partial(tools.perftest, link, test, size, count))
    yield row("RU send latency 8 B", "us", partial(tools.pair, link, "ru", "lat", many // 10))
    yield row("RU write 8 B", "M/s", partial(tools.pair, link, "ru", "rate", many))
    allreduce = partial(tools.mpi_over_verbs, link, "allreduce", 8, 10000)
    yield row("MPI allreduce, 8 ranks", "us", allreduce)


def hooks(tools: Tools) -> Iterator[Row]:
    without = partial(tools.allocations, None)
    for regions, name, target in (
        ("none", "nothing registered", 1.5),
        ("live", "among 1000 regions", 1.5),
        ("freed", "a freed block still registered", None),
    ):
        ours = partial(tools.allocations, regions)
        yield Row("heap", f"malloc and free, {name}", "ns", ours, "no Ferrule", without, target)


def rows(tools: Tools, veth: Network) -> Iterator[Row]:
    yield from hooks(tools)
    yield from shared_memory(tools)
    yield from every_link(tools, "shm", "auto")
    for link in ("udp", "raw"):
        yield from sockets(tools, link, veth)
        yield from every_link(tools, link, link)
    for path, link, target in (("shm", "auto", 0.7), ("udp", "udp", 2)):
        yield from collectives(tools, path, link, target)
        yield from waiting(tools, path, link)
        yield from checking(tools, path, link)


def beside_soft_roce(tools: Tools, veth: Network) -> Iterator[Row]:
    """For the emulated guest, which is slow and has one CPU. Both use Soft-RoCE's path MTU."""
    # Soft-RoCE has the RoCE port in our own namespace.
    elsewhere = (veth[1], veth[1])
    for unit, test, size, count in (
        ("us", "send_lat", 8, 300),
        ("GB/s", "write_bw", 65536, 500),
        ("GB/s", "read_bw", 65536, 500),
        ("M/s", "write_bw", 8, 20000),
    ):
        name = f"ib_{test} {size} B, emulated"
        measure = partial(tools.perftest, test=test, size=size, count=count, arguments="-x1 -m1024")
        for path, link in (("shm", "auto"), ("udp", "udp")):
            ours = partial(measure, link, network=elsewhere)
            yield Row(path, name, unit, ours, "rxe", partial(measure, "rxe"), None)

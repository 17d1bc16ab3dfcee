"""Fixtures that give a test a cluster, and leave nothing behind."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Callable, Iterator

import pytest

from ._cluster import Cluster


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "ferrule_cluster(size, **settings): the cluster of the ferrule_cluster fixture"
    )


@pytest.fixture
def ferrule_cluster_factory() -> Iterator[Callable[..., Cluster]]:
    """Starts clusters as `ferrule.Cluster` does, and ends them with the test."""
    with ExitStack() as stack:

        def start(*size: int, **settings: Any) -> Cluster:
            return stack.enter_context(Cluster(*size, **settings))

        yield start


@pytest.fixture
def ferrule_cluster(request: pytest.FixtureRequest) -> Iterator[Cluster]:
    """Two hosts, or what the marker `ferrule_cluster` asks for.

    Under `ferrule cluster --head` it is that cluster, unless the marker asks for another.
    """
    marker = request.node.get_closest_marker("ferrule_cluster")
    with choose(*marker.args, **marker.kwargs) if marker else choose() as cluster:
        yield cluster


def choose(size: int | None = None, **settings: Any) -> Cluster:
    around = Cluster.current()
    if around is not None and not settings and size in (None, len(around)):
        return around
    return Cluster(**settings) if size is None else Cluster(size, **settings)

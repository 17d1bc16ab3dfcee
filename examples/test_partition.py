"""A partition and its healing, as a pytest sees them: pytest test_partition.py

It needs ibv_rc_pingpong, from ibverbs-utils. Put your own server and client in its place.
"""

import pytest

import ferrule

PINGPONG = "ibv_rc_pingpong --gid-idx 0 --chk --events --iters 100"
PORT = 18515


def ping(client: ferrule.Host, server: ferrule.Host) -> str:
    server.start(PINGPONG)
    server.wait_until_listening(PORT)
    output: str = client.run(f"{PINGPONG} {server.address}", timeout=60).stdout
    return output


@pytest.mark.ferrule_cluster(3)
def test_a_partition_and_its_healing(ferrule_cluster: ferrule.Cluster) -> None:
    a, b, c = ferrule_cluster

    # The programs can still meet over TCP, so it is a work request that fails.
    ferrule_cluster.partition(a, b, rdma_only=True)
    with pytest.raises(ferrule.CommandFailed, match="transport retry counter exceeded"):
        ping(a, b)
    assert "100 iters" in ping(a, c)

    ferrule_cluster.heal(a, b)
    assert "100 iters" in ping(a, b)

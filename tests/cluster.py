"""A real Ray cluster of two nodes, for a process that is alone in its network namespace."""

import contextlib
import os
import socket
import subprocess
import tempfile


@contextlib.contextmanager
def two_nodes():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under unshare --net"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 100 * 2**20}
    # The nodes start in another folder, so that they cannot see the user's files by accident.
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:
        os.environ |= {"RAY_TMPDIR": scratch, "HOME": scratch}
        with contextlib.chdir(scratch):
            head = small | {"include_dashboard": False}
            cluster = Cluster(initialize_head=True, head_node_args=head)
            second = cluster.add_node(**small)
        try:
            yield cluster, second
        finally:
            import ray

            ray.shutdown()
            cluster.shutdown()

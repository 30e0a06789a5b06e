"""A Ray head and two one-CPU nodes. It prints its address, and removes a node for each line that it reads."""

import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    memory = {"object_store_memory": 2**29}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **memory})
    nodes = [cluster.add_node(num_cpus=1, **memory) for _ in range(2)]
    print("address", cluster.address, flush=True)
    for _ in sys.stdin:
        cluster.remove_node(nodes.pop(), allow_graceful=False)

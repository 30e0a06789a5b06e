import os
import subprocess
import sys

TWICE = """
import signal, subprocess, psutil
from bfdet_ray.config import ClusterConfig
from bfdet_ray.runtime.cluster import connect

for _ in range(2):
    with connect(ClusterConfig()):
        import ray
        print("answer", ray.get(ray.remote(lambda: 42).remote()), ray.util.get_node_ip_address())
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        own = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    assert own.poll() is None, "it killed a process that was not Ray's"
    own.communicate()
    assert not psutil.Process().children(recursive=True)
"""


def test_one_process_starts_two_private_clusters_from_a_home_that_ray_has_used(tmp_path):
    (tmp_path / ".ray").mkdir()
    plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    output = subprocess.check_output([sys.executable, "-c", TWICE], env=plain | {"HOME": str(tmp_path)}, text=True)
    assert output.count("answer 42 127.0.0.1") == 2

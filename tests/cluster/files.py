"""The files in cluster/, as Ray's autoscaler sees them."""

from pathlib import Path

import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config

ROOT = Path(__file__).parents[2]


def load(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


def ray_cluster(name):
    """The RayCluster that KubeRay makes of a RayJob or a RayService."""
    spec = load(name)["spec"]
    cluster = spec.get("rayClusterSpec") or spec["rayClusterConfig"]
    return {"metadata": {"name": "bfdet", "namespace": "default"}, "spec": cluster}


def autoscaler_settings(name):
    return (
        prepare_config(load(name)) if name == "aws.yaml" else _derive_autoscaling_config_from_ray_cr(ray_cluster(name))
    )

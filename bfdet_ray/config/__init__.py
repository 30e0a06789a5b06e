"""Typed settings, from a YAML file and `key=value` overrides. Each is documented in this package, once."""

from bfdet_ray.config.data import DataConfig
from bfdet_ray.config.detector import DetectorConfig
from bfdet_ray.config.fields import absolute, checked_names
from bfdet_ray.config.labelling import LabelConfig, LlmConfig
from bfdet_ray.config.loading import load_config, settings
from bfdet_ray.config.training import Schedule, TrainConfig
from bfdet_ray.config.whole import ClusterConfig, Config

__all__ = [
    "ClusterConfig", "Config", "DataConfig", "DetectorConfig", "LabelConfig", "LlmConfig",
    "Schedule", "TrainConfig", "absolute", "checked_names", "load_config", "settings",
]  # fmt: skip

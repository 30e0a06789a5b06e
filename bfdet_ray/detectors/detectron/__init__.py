"""The paper's two-stage detectors. Only this package imports detectron2."""

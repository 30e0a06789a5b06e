"""Defaults that `bfdet --help` shows. They are apart from the code that uses them, which is slow to import."""

DEFAULT_MIN_SCORE = 0.2
DEFAULT_ROOT = "~/bfdet-data"
DEFAULT_OUTPUTS = {"onnx": "detector.onnx", "coco": "labels.json", "yolo": "labels-yolo"}
# Not the LLM's variable, which may hold the key of a paid account.
DETECTOR_KEY_VARIABLE = "BFDET_DETECTOR_API_KEY"

"""BFDet on OV-COCO (Faster R-CNN, ResNet-50 C4), from base training to the scores.

ray job submit -- python jobs/train_coco.py [CONFIG.yaml] [key=value ...]
"""

import sys
from pathlib import Path

from bfdet_ray.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["run", *sys.argv[1:]], Path(__file__).parents[1] / "configs/ov_coco/base.yaml"))

"""BFDet on OV-LVIS (CenterNet2, ResNet-50), from base training to the scores.

ray job submit -- python jobs/train_lvis.py [CONFIG.yaml] [key=value ...]
"""

import sys
from pathlib import Path

from bfdet_ray.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["run", *sys.argv[1:]], Path(__file__).parents[1] / "configs/ov_lvis/base.yaml"))

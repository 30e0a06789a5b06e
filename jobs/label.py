"""Label a dataset on a cluster: `ray job submit -- python jobs/label.py [CONFIG.yaml] [key=value ...]`."""

import sys

from bfdet_ray.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["label", *sys.argv[1:]]))

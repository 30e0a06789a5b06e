"""Every stage on a cluster: `ray job submit -- python jobs/run.py [CONFIG.yaml] [key=value ...]`."""

import sys

from bfdet_ray.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["run", *sys.argv[1:]]))

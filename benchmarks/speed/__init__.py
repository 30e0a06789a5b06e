"""The speed table: what a user does, beside a competent baseline, at one size and at ten times that size.

    python -m benchmarks.speed SHARED OUTPUT [ROW ...] [--base MODEL] [--project] [--scale 1]

SHARED holds data/coco-mini, data/lvis and bin/score_labels.py. Run it from the checkout's root, on an idle Linux
machine. Each measurement goes into OUTPUT/speed.json as it ends, and is not repeated. The table is OUTPUT/speed.md.
"""

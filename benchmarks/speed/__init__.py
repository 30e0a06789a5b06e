"""The speed table: what a user does, beside a competent baseline, at one size and at ten times that size.

    python -m benchmarks.speed SHARED OUTPUT [ROW ...] [--base MODEL] [--minutes N] [--scale 1] [--whole]

SHARED holds data/coco-mini, data/lvis and bin/score_labels.py. Run it from the checkout's root, on an idle Linux
machine that has the models already. Each measurement goes into OUTPUT/speed.json as it ends, and is not repeated, so
changed code needs a new OUTPUT. The table is OUTPUT/speed.md, and each command's output is in OUTPUT/logs.
"""

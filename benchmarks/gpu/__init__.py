"""Images a second on one GPU in bfloat16, beside the baselines, and the share of the card's peak arithmetic.

    python -m benchmarks.gpu --peak-tflops 989 [ROW ...]
    python -m benchmarks.gpu --device cpu

It needs no Ray, no detectron2, no data and no download: the photos are made up, and the weights are random ones of the
real architectures. `--device cpu` shrinks the models, and shows only that the script runs.
"""

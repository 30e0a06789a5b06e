extends: ../detic_long.yaml
output: ~/bfdet-runs/ov_coco/detic_long_control
train.bfdet_weight: 0

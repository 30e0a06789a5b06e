extends: ../baron_long.yaml
output: ~/bfdet-runs/ov_coco/baron_long_control
train.bfdet_weight: 0

extends: ../base_long.yaml
output: ~/bfdet-runs/ov_coco/base_long_control
train.bfdet_weight: 0

extends: ../vild_long.yaml
output: ~/bfdet-runs/ov_coco/vild_long_control
train.bfdet_weight: 0

extends: ../vild_long.yaml
output: ~/bfdet-runs/ov_lvis/vild_long_control
train.bfdet_weight: 0

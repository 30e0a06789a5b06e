extends: ../baron_long.yaml
output: ~/bfdet-runs/ov_lvis/baron_long_control
train.bfdet_weight: 0

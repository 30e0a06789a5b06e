extends: ../base_long.yaml
output: ~/bfdet-runs/ov_lvis/base_long_control
train.bfdet_weight: 0

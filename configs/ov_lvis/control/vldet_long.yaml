extends: ../vldet_long.yaml
output: ~/bfdet-runs/ov_lvis/vldet_long_control
train.bfdet_weight: 0

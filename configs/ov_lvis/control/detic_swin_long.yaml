extends: ../detic_swin_long.yaml
output: ~/bfdet-runs/ov_lvis/detic_swin_long_control
train.bfdet_weight: 0

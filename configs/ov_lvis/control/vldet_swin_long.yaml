extends: ../vldet_swin_long.yaml
output: ~/bfdet-runs/ov_lvis/vldet_swin_long_control
train.bfdet_weight: 0

extends: ../vldet_swin.yaml
output: ~/bfdet-runs/ov_lvis/vldet_swin_control
stages: ../vldet_swin/stages
train.bfdet_weight: 0

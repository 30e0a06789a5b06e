extends: ../detic_swin.yaml
output: ~/bfdet-runs/ov_lvis/detic_swin_control
stages: ../detic_swin/stages
train.bfdet_weight: 0

extends: ../regionclip.yaml
output: ~/bfdet-runs/ov_lvis/regionclip_control
stages: ../regionclip/stages
train.bfdet_weight: 0

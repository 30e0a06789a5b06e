extends: ../vild.yaml
output: ~/bfdet-runs/ov_lvis/vild_control
stages: ../vild/stages
train.bfdet_weight: 0

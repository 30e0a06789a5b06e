extends: ../base.yaml
output: ~/bfdet-runs/ov_lvis/base_control
stages: ../base/stages
train.bfdet_weight: 0

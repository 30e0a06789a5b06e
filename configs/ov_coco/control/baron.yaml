extends: ../baron.yaml
output: ~/bfdet-runs/ov_coco/baron_control
stages: ../baron/stages
train.bfdet_weight: 0

extends: ../detic.yaml
output: ~/bfdet-runs/ov_coco/detic_control
stages: ../detic/stages
train.bfdet_weight: 0

extends: ../vild.yaml
output: ~/bfdet-runs/ov_coco/vild_control
stages: ../vild/stages
train.bfdet_weight: 0

extends: ../vldet.yaml
output: ~/bfdet-runs/ov_coco/vldet_control
stages: ../vldet/stages
train.bfdet_weight: 0

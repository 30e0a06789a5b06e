extends: detic.yaml
output: ~/bfdet-runs/ov_coco/detic_long
stages: ../detic/stages
train:
  workers: 8
  steps: 90000
  rate: 0.02

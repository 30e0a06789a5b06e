extends: vldet.yaml
output: ~/bfdet-runs/ov_coco/vldet_long
stages: ../vldet/stages
train:
  workers: 8
  steps: 90000
  rate: 0.02

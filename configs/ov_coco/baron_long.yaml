extends: baron.yaml
output: ~/bfdet-runs/ov_coco/baron_long
stages: ../baron/stages
train:
  workers: 8
  steps: 90000
  batch_size: 16
  rate_batch: 16
  rate: 0.02

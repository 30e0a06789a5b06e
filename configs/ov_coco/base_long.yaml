extends: base.yaml
output: ~/bfdet-runs/ov_coco/base_long
stages: ../base/stages
train:
  workers: 8
  steps: 90000
  batch_size: 16
  rate_batch: 16
  rate: 0.02

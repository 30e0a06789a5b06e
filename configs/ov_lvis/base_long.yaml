extends: base.yaml
output: ~/bfdet-runs/ov_lvis/base_long
stages: ../base/stages
train:
  workers: 8
  steps: 90000
  batch_size: 64
  rate_batch: 64
  group_size: 8

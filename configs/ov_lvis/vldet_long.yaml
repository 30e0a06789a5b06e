extends: vldet.yaml
output: ~/bfdet-runs/ov_lvis/vldet_long
stages: ../vldet/stages
train:
  workers: 8
  steps: 90000
  batch_size: 32
  rate_batch: 32
  group_size: 8
  rate: 1e-4

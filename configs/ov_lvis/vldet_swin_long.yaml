extends: vldet_swin.yaml
output: ~/bfdet-runs/ov_lvis/vldet_swin_long
stages: ../vldet_swin/stages
train:
  workers: 8
  steps: 90000
  batch_size: 16
  rate_batch: 16
  group_size: 4
  rate: 1e-4

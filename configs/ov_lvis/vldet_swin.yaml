extends: vldet.yaml
output: ~/bfdet-runs/ov_lvis/vldet_swin
detector:
  backbone: swin_b
base:
  steps: 180000
  batch_size: 32
  rate_batch: 32
  group_size: 4
  rate: 1e-4
  image_size: 896
train:
  image_size: 896
  weak_ratio: 4

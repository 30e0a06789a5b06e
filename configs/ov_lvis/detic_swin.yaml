extends: base.yaml
output: ~/bfdet-runs/ov_lvis/detic_swin
data:
  image_labels: imagenet/image_labels.json
  weak_images: imagenet/images
detector:
  host: detic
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

# OV-LVIS: CenterNet2 with ResNet-50, on the 866 frequent and common classes. The 337 rare ones are novel.
extends: ../paper.yaml
output: ~/bfdet-runs/ov_lvis/base
data:
  images: coco
  annotations: lvis/lvis_v1_train.json
  val_annotations: lvis/lvis_v1_val.json
  hold_out_rare: true
detector:
  kind: centernet2
  variant: lvis
  masks: true
  detections: 300
base:
  steps: 90000
  batch_size: 64
  rate_batch: 64
  group_size: 8
  rate: 2e-4
  warm_up: 10000
  augment: large_jitter
  image_size: 640
  repeat_threshold: 0.001
train:
  rate: 2e-4
  augment: large_jitter
  image_size: 640
  repeat_threshold: 0.001

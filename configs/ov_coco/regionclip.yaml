extends: base.yaml
output: ~/bfdet-runs/ov_coco/regionclip
detector:
  kind: clip_c4
  host: regionclip
base:
  rate: 0.002
  warm_up: 5000

extends: base.yaml
output: ~/bfdet-runs/ov_lvis/vldet
data:
  captions: cc3m/captions.json
  weak_images: cc3m/images
detector:
  host: vldet
train:
  weak_ratio: 2

# The OV-LVIS recipe, small enough for two CPU cores, on coco-mini in LVIS form. It shows that the job works, no more.
# Make the data first: python benchmarks/make_lvis_small.py ../shared/data ~/bfdet-data/lvis_small
extends: ov_lvis/base.yaml
output: ~/bfdet-runs/lvis_small
data:
  root: ~/bfdet-data/lvis_small
detector:
  backbone: resnet18
  image_size: 256
  channels: 64
  rois: 64
  proposals: 8
llm:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
label:
  max_prompts: 48
  min_score: 0.3
base:
  workers: 2
  steps: 400
  batch_size: 4
  rate_batch: 4
  group_size: 2
  rate: 5e-4
  warm_up: 50
  augment: flip
  image_size: 256
train:
  workers: 2
  steps: 100
  batch_size: 4
  warm_up: 15
  augment: flip
  image_size: 256

# What the paper's two benchmarks share. label.pool=dataset and label.matcher=detector are this project's alternatives.
data:
  root: ~/bfdet-data
  skip_empty: true
label:
  pool: region
  matcher: clip
base:
  workers: 8
  warm_up: 1000
  weight_decay: 1e-4
  checkpoint_every: 2000
train:
  workers: 4
  batch_size: 8
  rate_batch: 8
  steps: 9000
  warm_up: 1000
  weight_decay: 1e-4

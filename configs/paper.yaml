# What the paper's two benchmarks share. This project's improvements are label.pool=dataset and train.pseudo_losses=true.
data:
  root: ~/bfdet-data
  skip_empty: true
llm:
  model: Qwen/Qwen3-8B  # On vLLM, with thinking off. It needs a GPU.
label:
  pool: region
  matcher: clip
  omega: 0.6
  scene_prior: 0
  part_share: 1
  min_score: 0.5
base:
  workers: 8
  warm_up: 1000
  weight_decay: 1e-4
  checkpoint_every: 2000
train:
  pseudo_losses: false
  workers: 4
  batch_size: 8
  rate_batch: 8
  steps: 9000
  warm_up: 1000
  weight_decay: 1e-4

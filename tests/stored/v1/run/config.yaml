samples: 3
baseline: test-time
sample_dropout: true
sentence_policy:
  width: null
  hidden: null
  beta: 0.6
  guidance: 1.0
  lr: null
  printed: false
ren:
  width: null
  hidden: null
  gamma: 15.0
  lr: 0.0001
  printed: false
data: scenes
features: null
encoder: patches
encoder_weights: null
image_size: null
grid_size: 2
min_count: 1
scene_count: 32
cache_dir: cache
size: tiny
seed: 0
runs_dir: runs
batch_size: 8
min_epoch_batches: 1
workers: 0
save_minutes: 10.0
optimiser:
  lr: 0.001
  schedule: constant
  warmup_steps: 0
  weight_decay: 0.0
  beta2: 0.999
trainer:
  max_epochs: 1
  accelerator: cpu
beam_size: 1
max_length: null
start_from: pretrain-xe
start_decoder: null
rewards:
  cider:
    use: null
    weight: 0.4
    eos: true
    margin: 0.2
    network: null
  vision_language:
    use: null
    weight: 0.6
    eos: true
    margin: 0.2
    network: null

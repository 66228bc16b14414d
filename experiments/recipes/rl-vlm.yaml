# vlm-xe, and then CIDEr against the image's other samples.
extends: _base
module: rl
size: small
model: HuggingFaceTB/SmolVLM-256M-Instruct
start_from: vlm-xe
rewards: {cider: {weight: 1}}
baseline: leave-one-out
sample_dropout: false
beam_size: 3
length_penalty: 0.6
sampling: {temperature: 0.4}
optimiser: {lr: 1.0e-4, schedule: cosine, warmup_steps: 5}
trainer: {max_epochs: 1, gradient_clip_val: 1.0}
paper: {batch_size: 16, image_size: null}
small: {batch_size: 8}
tiny:
  model: tiny
  samples: 3
  optimiser: {lr: 1.0e-3, warmup_steps: 0}

# The strongest captioner here: CLIP, a Transformer, and CIDEr against the image's other samples.
extends: rl-scst
size: small
start_from: best-xe
baseline: leave-one-out
paper:
  allow_doubling: null
  encoder: vit_base_patch16_clip_quickgelu_224.openai
  encoder_weights: hf-hub:timm/vit_base_patch16_clip_224.openai/open_clip_model.safetensors
  image_size: null
  optimiser: {lr: 1.0e-5}
  trainer: {max_epochs: 15}
small:
  encoder: vit_base_patch32_clip_quickgelu_224.openai
  encoder_weights: hf-hub:timm/vit_base_patch32_clip_224.openai/open_clip_model.safetensors
  sampling: {temperature: 0.5}
  optimiser: {lr: 1.5e-4}
  trainer: {max_epochs: 7}

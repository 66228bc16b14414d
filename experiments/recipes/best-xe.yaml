# The XE stage of rl-best: a Transformer on CLIP's features.
extends: pretrain-xe
size: small
decoder: transformer
paper:
  allow_doubling: null
  encoder: vit_base_patch16_clip_quickgelu_224.openai
  encoder_weights: hf-hub:timm/vit_base_patch16_clip_224.openai/open_clip_model.safetensors
  image_size: null
  decoder: {heads: 8, dropout: 0.1}
  optimiser: {schedule: cosine, warmup_steps: 2000, beta2: 0.98}
  trainer: {max_epochs: 15}
small:
  encoder: vit_base_patch32_clip_quickgelu_224.openai
  encoder_weights: hf-hub:timm/vit_base_patch32_clip_224.openai/open_clip_model.safetensors
  decoder: {layers: 2, dropout: 0.15, feature_dropout: 0.4}
  optimiser: {lr: 2.0e-3, weight_decay: 0.15}
  trainer: {max_epochs: 11}
tiny:
  decoder: {layers: 1}

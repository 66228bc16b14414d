# A pretrained vision-language model, fine-tuned on the references with LoRA.
extends: _base
module: xe
size: small
model: HuggingFaceTB/SmolVLM-256M-Instruct
decoder: {use: pretrained, width: 256}  # the width is that of any sentence policy or REN
lora: {rank: 16}
beam_size: 3
length_penalty: 0.6
optimiser: {lr: 4.0e-4, schedule: cosine, warmup_steps: 10}
trainer: {max_epochs: 1, gradient_clip_val: 1.0}
paper: {batch_size: 16, image_size: null}
small:
  batch_size: 4
  trainer: {max_epochs: 2}
tiny:
  model: tiny
  decoder: {width: 16}
  optimiser: {lr: 1.0e-2, warmup_steps: 0}

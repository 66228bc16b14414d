# MLPR's word policy, trained on the references (Eq. 1). decoder=cnn-rnn gives the paper's other one.
extends: _base
module: xe
decoder: attention
paper:
  allow_doubling: true
  optimiser: {lr: 5.0e-4}
  trainer: {max_epochs: 30}
small:
  decoder: {width: 256, attention_width: 128, dropout: 0.3, feature_dropout: 0.4, tie_embeddings: true}
  optimiser: {lr: 3.0e-3, schedule: cosine, warmup_steps: 50, beta2: 0.98, weight_decay: 0.1}
  trainer: {max_epochs: 8}
tiny:
  decoder: {width: 32, attention_width: 16, dropout: 0.1}
  optimiser: {lr: 1.0e-2}
  trainer: {max_epochs: 2}

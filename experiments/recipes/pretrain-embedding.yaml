# MLPR's visual-semantic embedding (Eq. 4), which becomes the vision_language reward.
extends: _base
module: embedding
network: embedding
paper:
  reader: {width: 512, hidden: 2048}
  optimiser: {lr: 2.0e-4}
  trainer: {max_epochs: 30}
small:
  reader: {width: 256, hidden: 256, dropout: 0.2}
  optimiser: {lr: 2.0e-3, schedule: cosine}
  trainer: {max_epochs: 4}
tiny:
  reader: {width: 16, hidden: 16}
  optimiser: {lr: 1.0e-2}
  trainer: {max_epochs: 2}

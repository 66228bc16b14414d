# What every stage shares. A section named after a size holds what differs at that size.
trainer: {precision: auto}
encoder_precision: auto
paper:
  encoder: resnet101.tv_in1k
  image_size: 448
  grid_size: 14
  batch_size: 64
small:
  encoder: resnet50.a1_in1k
  grid_size: 7
  batch_size: 32
tiny:
  encoder: patches
  grid_size: 4
  batch_size: 8
  min_epoch_batches: 1
  min_count: 1
  scene_count: 64
  # Its products are too small to gain from bf16, and in fp32 every machine gives the same results.
  trainer: {precision: 32-true}
  encoder_precision: 32-true

# What fine-tuning gives a pretrained model, and what each paper adds to that.
title: What helps a pretrained model?
rows:
  untuned: {recipe: vlm-xe, trainer.max_steps: 0}
  xe: {recipe: vlm-xe}
  xe-longer: {recipe: vlm-xe, start_from: vlm-xe, steps_of: rl}
  rl: {recipe: rl-vlm, control: xe-longer}
  vision-language: {recipe: rl-vlm, rewards.vision_language.weight: 0.6, rewards.cider.weight: 0.4, control: rl}
  mlpr:
    recipe: rl-vlm
    rewards: {vision_language: {weight: 0.6}, cider: {weight: 0.4}}
    sentence_policy.beta: 0.6
    control: rl
  sn: {recipe: rl-vlm, rewards.sn.weight: 0.3, control: rl}
  ren: {recipe: rl-vlm, ren.gamma: 15, control: rl}

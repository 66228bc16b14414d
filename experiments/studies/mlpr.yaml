# Table 2 of Liu et al. 2018. The paper compares RL with a model that stopped after XE, and has no row for plain SCST.
title: MLPR's Table 2
source: Liu et al. 2018, on COCO
rows:
  xe: {recipe: mlpr-row1, published: 0.921}
  xe-longer: {recipe: mlpr-row1, start_from: mlpr-row1, steps_of: full}
  scst: {recipe: rl-scst, start_from: mlpr-row1, control: xe-longer}
  no-sentence-policy: {recipe: mlpr-row2, control: [xe-longer, scst], published: 1.009}
  language-only: {recipe: mlpr-row3, control: [xe-longer, scst], published: 1.007}
  vision-only: {recipe: mlpr-row4, control: xe-longer, published: 0.996}
  no-guidance: {recipe: mlpr-row5, control: [no-sentence-policy, language-only, vision-only], published: 1.011}
  full: {recipe: mlpr-full, control: [xe-longer, scst, no-guidance], published: 1.042}

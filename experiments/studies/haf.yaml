# Tables 1 to 5 of Wu et al. 2020. Its REN rows train longer than their baseline, so here SCST trains on as a control.
title: HAF, REN and SN
source: Wu et al. 2020, on COCO
rows:
  # Table 1: the decoders after XE
  topdown-xe: {recipe: topdown-xe, published: 1.054}
  soft-attention-xe: {recipe: soft-attention-xe, control: topdown-xe}
  hard-attention-xe: {recipe: hard-attention-xe, control: topdown-xe}
  haf-xe: {recipe: haf-xe, control: topdown-xe, published: 1.090}
  # Table 2: after SCST
  haf-xe-longer: {recipe: haf-xe, start_from: haf-xe, steps_of: haf-scst}
  topdown-scst: {recipe: topdown-scst, published: 1.111}
  att2in-scst: {recipe: att2in-scst, control: topdown-scst, published: 1.114}
  att2all-scst: {recipe: att2all-scst, control: topdown-scst, published: 1.140}
  haf-scst: {recipe: haf-scst, control: [topdown-scst, haf-xe-longer], published: 1.154}
  # Table 3: REN. scst-longer is the REN stage without REN, and ren-0 is that stage with a REN that never learns.
  scst-longer: {recipe: haf-ren, ren: null, steps_of: ren-15}
  ren-0: {recipe: haf-ren-gamma0, control: scst-longer}
  ren-1: {recipe: haf-ren-gamma1, control: scst-longer, published: 1.152}
  ren-5: {recipe: haf-ren-gamma5, control: scst-longer, published: 1.157}
  ren-10: {recipe: haf-ren-gamma10, control: scst-longer, published: 1.159}
  ren-15: {recipe: haf-ren, control: [scst-longer, ren-0], published: 1.162}
  ren-20: {recipe: haf-ren-gamma20, control: scst-longer, published: 1.158}
  scst-from-xe: {recipe: haf-ren-from-xe, ren: null, steps_of: ren-from-xe}
  ren-from-xe: {recipe: haf-ren-from-xe, control: scst-from-xe, published: 1.130}
  # Table 4: SN's weight
  sn-0.3: {recipe: haf-sn, control: haf-scst, published: 1.160}
  sn-0.5: {recipe: haf-sn-beta05, control: haf-scst, published: 1.156}
  sn-0.8: {recipe: haf-sn-beta08, control: haf-scst, published: 1.156}
  # Table 5: both
  sn-ren: {recipe: rl-haf, control: [scst-longer, ren-15], published: 1.164}

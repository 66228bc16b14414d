# The rewards that `captionrl agreement` measures. Only the stages that train their networks are run.
extends: rl-scst
rewards: {cider: {}, bleu: {}, rouge: {}, vision_language: {}, sn: {}}

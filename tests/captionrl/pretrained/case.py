"""A model with some encoded images, as our policy and as the library runs it."""

import torch

from captionrl.encoders import make_encoder
from captionrl.features import Level
from captionrl.networks.base import Shapes
from captionrl.networks.decoders import DecoderSettings
from captionrl.pretrained import policy as pretrained
from captionrl.pretrained.loading import load_model
from captionrl.pretrained.policy import PretrainedPolicy
from datamodules.prepared import DataSettings


class Case:
    def __init__(self, model, images, prompt="a"):
        encoder = make_encoder(DataSettings(model=str(model), prompt=prompt).encoder_spec())
        self.spec, self.prompter, levels = encoder.spec, encoder.prompter, list(encoder.encode(images))
        self.features = {name: Level.stack([image[name] for image in levels]) for name in levels[0]}

    def policy(self, rank=2, spread=0.1):
        spec = self.spec
        base = spec.name, spec.weights_digest, spec.prompt, spec.fast
        policy = PretrainedPolicy(DecoderSettings(), Shapes(4, {}), *base, rank, 2 * rank).train()
        for name, weight in policy.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=spread)
        return policy

    def library(self, policy, rank=2):
        """The whole model, with the policy's adapter or layers."""
        model = load_model(self.spec.name, self.spec.weights_digest, torch.float32)
        pretrained._make_trainable(model, rank, 2 * rank)
        for theirs, ours in zip(trained(model), trained(policy), strict=True):
            theirs.data.copy_(ours.data)
        return model.eval()


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]

"""`trainer.strategy=fsdp`: FSDP for a pretrained model's frozen layers, and DDP for all that trains.

Lightning's own FSDPStrategy runs only on GPUs, and would shard the adapter and the optimiser's state too. Those are
small. Kept whole, they leave checkpoints and resuming as they are under DDP.
"""

from pytorch_lightning.strategies import DDPStrategy
lazy from torch.distributed.tensor import DTensor

from captionrl.pretrained.policy import PretrainedPolicy, shard_policies
from lightning_modules.captioning import CaptioningModule


class ShardedStrategy(DDPStrategy):
    def model_to_device(self) -> None:
        module = self.lightning_module
        if isinstance(module, CaptioningModule):  # the reward networks' stages are small
            shard_policies([each for each in module.policies() if isinstance(each, PretrainedPolicy)], self.root_device)
            sharded = [name for name, weight in module.named_parameters() if isinstance(weight, DTensor)]
            vars(module)["_ddp_params_and_buffers_to_ignore"] = sharded
        super().model_to_device()

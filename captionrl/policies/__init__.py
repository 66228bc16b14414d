"""The policy seam: all that search, sampling, validation and RL know about a captioner."""

from captionrl.policies.base import Policy, Step
from captionrl.policies.distribution import SOFTMAX, Distribution
from captionrl.policies.sampling import Samples
from captionrl.policies.tokenizer import Tokenizer

__all__ = ["SOFTMAX", "Distribution", "Policy", "Samples", "Step", "Tokenizer"]

import pytest
import torch
from torch.testing import assert_close

from captionrl.policies import Distribution
from captionrl.pretrained.frozen_head import frozen_head_log_probs


@pytest.mark.parametrize(
    ("distribution", "smoothing"),
    [(Distribution(), 0.0), (Distribution(), 0.2), (Distribution(0.6, top_k=4), 0.0), (Distribution(top_p=0.7), 0.0)],
)
def test_values_and_gradients_are_autograds(distribution, smoothing):
    head = torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.GELU(), torch.nn.Linear(6, 11)).requires_grad_(False)
    outputs, targets, weights = torch.randn(7, 5, requires_grad=True), torch.randint(11, (7,)), torch.randn(7)
    of_all = distribution.log_probs(head(outputs), targets)
    expected = of_all[range(7), targets]
    if smoothing:
        expected = (1 - smoothing) * expected + smoothing * of_all.mean(1)
    ours = frozen_head_log_probs(head, outputs, targets, distribution, smoothing)
    assert_close(ours, expected)
    assert_close(*(torch.autograd.grad(values @ weights, outputs) for values in (ours, expected)))
    with torch.no_grad():
        assert_close(frozen_head_log_probs(head, outputs, targets, distribution, smoothing), expected)

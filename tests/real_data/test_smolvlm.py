"""The default pretrained model, with its published weights, on Flickr8k photos."""

import os
from pathlib import Path

import pytest
import torch

from captionrl.decoding import DecodeSettings, decode
from captionrl.images.loading import load_image
from captionrl.pretrained import encoder, policy
from datamodules.prepared import DEFAULT_PROMPT
from tests.captionrl.pretrained.case import Case

pytestmark = pytest.mark.real_data


def test_the_fast_path_writes_and_scores_as_the_library_does(monkeypatch):
    for module in (encoder, policy):
        monkeypatch.setattr(module, "fastest_dtype", lambda: torch.float32)
    photos = sorted((Path(os.environ["CAPTIONRL_DATA"]) / "flickr8k").rglob("*.jpg"))[:2]
    images = list(map(load_image, photos))
    case = Case("HuggingFaceTB/SmolVLM-256M-Instruct", images, DEFAULT_PROMPT)
    assert case.spec.fast
    ours = case.policy(spread=0.01)
    model, tokenizer = case.library(ours), ours.tokenizer
    captions = decode(ours, case.features, DecodeSettings(max_length=8))
    assert captions[0].tolist() != captions[1].tolist()
    for image, caption, log_probs in zip(images, captions, ours.score(case.features, captions[:, None]), strict=True):
        generated = model.generate(
            **case.prompter.inputs(image),
            max_new_tokens=8,
            suppress_tokens=tokenizer.banned,
            output_scores=True,
            return_dict_in_generate=True,
        )
        expected = torch.cat(generated.scores).log_softmax(1).max(1)
        assert caption[caption >= 0].tolist() == expected.indices.tolist()
        torch.testing.assert_close(log_probs[0, caption >= 0], expected.values, atol=0.02, rtol=0)

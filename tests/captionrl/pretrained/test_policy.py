"""The policy against the library's own forward pass and `generate`, on each caption alone."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

from captionrl.decoding import DecodeSettings, decode
from captionrl.errors import UserError
from captionrl.features import INPUTS, Level
from captionrl.policies import Distribution, Policy
from captionrl.pretrained import attention
from captionrl.pretrained import encoder as encoding
from captionrl.pretrained import policy as pretrained
from captionrl.pretrained.cpu_tower import LinearWithGelu, attention_by_head, speed_up_tower
from captionrl.pretrained.loading import current_revision, load_model
from captionrl.pretrained.tiny import tiny_model
from captionrl.runtime import products
from captionrl.text.vocabulary import Vocabulary
from tests.captionrl.pretrained.case import Case, trained
from tests.captionrl.pretrained.families import FAMILIES, save

IMAGES = [
    Image.fromarray(np.random.default_rng(side).integers(256, size=(side, 48, 3), dtype=np.uint8))
    for side in (32, 80, 16)
]


@pytest.fixture(scope="module", autouse=True)
def full_precision():
    with pytest.MonkeyPatch.context() as patch:
        for module in (encoding, pretrained):
            patch.setattr(module, "fastest_dtype", lambda: torch.float32)
        yield


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, tmp_path_factory, full_precision):
    case = Case(save(request.param, tmp_path_factory.mktemp(request.param)), IMAGES)
    assert case.spec.fast == FAMILIES[request.param][1]
    return case


@pytest.mark.parametrize(("rank", "checkpointing"), [(2, False), (0, True)])
def test_samples_have_the_librarys_log_probabilities_and_gradients(case, rank, checkpointing, monkeypatch):
    monkeypatch.setattr(pretrained, "LOGITS_AT_ONCE", 2000)
    policy = case.policy(rank)
    policy.gradient_checkpointing = checkpointing
    policy.ban[policy.tokenizer.end_token] = 0.0 if case.prompter.is_blip else 3.0  # so that some captions end early
    samples, model = policy.sample(case.features, 3, 6, Distribution(0.8)), case.library(policy, rank)
    assert len((samples.tokens >= 0).sum(-1).unique()) > 1
    assert not set(samples.tokens.flatten().tolist()) & set(policy.tokenizer.banned)
    expected = torch.zeros(samples.log_probs.shape)
    for i, image in enumerate(IMAGES):
        for j, caption in enumerate(samples.tokens[i]):
            caption, inputs = caption[caption >= 0], case.prompter.inputs(image)
            inputs["input_ids"] = torch.cat([inputs["input_ids"], caption[None]], 1)
            for name, value in (("attention_mask", 1), ("mm_token_type_ids", 0)):
                if name in inputs:
                    inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(caption)), value=value)
            logits = model(**inputs).logits[0, -len(caption) - 1 : -1]
            expected[i, j, : len(caption)] = ((logits + policy.ban) / 0.8).log_softmax(1)[range(len(caption)), caption]
    assert_close(samples.log_probs, expected, atol=5e-3, rtol=5e-3)  # the store keeps half precision
    weights = torch.randn(expected.shape)
    ours, theirs = (
        torch.cat([part.flatten() for part in torch.autograd.grad((weights * values).sum(), trained(owner))])
        for values, owner in ((samples.log_probs, policy), (expected, model))
    )
    assert (ours - theirs).norm() < 5e-3 * theirs.norm()


def test_greedy_captions_are_those_of_generate(case):
    policy = case.policy()
    model, tokenizer = case.library(policy), policy.tokenizer
    ours = decode(policy, case.features, DecodeSettings(max_length=7))
    for image, caption in zip(IMAGES, ours.tolist(), strict=True):
        inputs, options = case.prompter.inputs(image), {"eos_token_id": tokenizer.end_token, "pad_token_id": 0}
        prompt_length = inputs["input_ids"].shape[1]
        if case.prompter.is_blip:
            inputs, options = case.prompter.processor(image, "a", return_tensors="pt"), {}
        generated = model.generate(**inputs, **options, max_new_tokens=7, suppress_tokens=tokenizer.banned)
        assert tokenizer.content(caption) == tokenizer.content(generated[0, prompt_length:].tolist())


@pytest.mark.parametrize("avx512", [False, True])
@pytest.mark.parametrize("rank", [0, 2])
def test_steps_give_the_scores_of_one_pass(case, rank, avx512, monkeypatch):
    monkeypatch.setattr(products, "MKL_HAS_AVX512", avx512)
    policy = case.policy(rank)
    policy.ban[policy.tokenizer.end_token] = 0.0 if case.prompter.is_blip else 3.0
    with torch.no_grad():
        tokens, by_steps = Policy.sample(policy, case.features, 4, 3)
        assert_close(by_steps, policy.score(case.features, tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("risk_samples", [0, 3])
def test_beams_in_a_batch_are_those_of_single_images(case, risk_samples):
    policy, settings = case.policy(), DecodeSettings(3, max_length=4, risk_samples=risk_samples)
    policy.tokenizer = policy.tokenizer.for_data(Vocabulary(["a"]))
    together = list(map(policy.tokenizer.content, decode(policy, case.features, settings).tolist()))
    for image, caption in enumerate(together):
        alone = {
            name: Level((vectors[image] if mask is None else vectors[image, mask[image]])[None])
            for name, (vectors, mask) in case.features.items()
        }
        assert policy.tokenizer.content(decode(policy, alone, settings)[0].tolist()) == caption


def test_the_state_is_the_adapter_and_a_frozen_copy_shares_the_base(case):
    policy = case.policy()
    assert policy.state_dict() and all("lora_" in name for name in policy.state_dict())
    frozen, captions = policy.frozen(), torch.tensor([[[7, 8]]]).expand(3, 1, 2)
    before = policy.score(case.features, captions)
    policy.load_state_dict({name: weight * 2 for name, weight in policy.state_dict().items()})
    assert_close(frozen.score(case.features, captions), before)
    assert not torch.allclose(policy.score(case.features, captions), before)
    assert len({*policy.parameters()} - {*frozen.parameters()}) == len(trained(policy))
    with pytest.raises(RuntimeError, match="Missing key"):
        policy.load_state_dict({})


def test_a_caption_keeps_its_case_its_script_and_any_name_of_a_control_token(case):
    tokenizer, text = case.policy().tokenizer, "Ein Hund, 狗: <image> <pad>!"
    if not case.prompter.is_blip:
        tokens = tokenizer.encode(text)
        assert tokenizer.text(tokens) == text and not {*tokens} & {*tokenizer.banned, tokenizer.end_token}
        assert tokenizer.end_token != tokenizer.library.eos_token_id  # the chat template's


@pytest.mark.parametrize("fault", [lambda queries: queries, lambda queries: queries.view(7)], ids=["wrong", "fails"])
def test_a_model_that_the_fast_path_gets_wrong_takes_the_plain_one(fault, tmp_path, monkeypatch):
    monkeypatch.setattr(attention.NextToken, "__call__", lambda self, layer, queries, *_: fault(queries))
    assert Case(save("llava", tmp_path), IMAGES).spec.fast is False


def test_rounding_in_bf16_does_not_cost_the_fast_path(tmp_path, monkeypatch):
    exact = encoding.PretrainedEncoder._last_logits_on_fast_path
    monkeypatch.setattr(encoding.PretrainedEncoder, "_last_logits_on_fast_path", lambda *given: exact(*given) * 1.04)
    assert not Case(save("smolvlm", tmp_path), IMAGES).spec.fast
    monkeypatch.setattr(encoding, "fastest_dtype", lambda: torch.bfloat16)
    assert Case(tmp_path, IMAGES).spec.fast


def test_an_encoder_decoder_is_refused(tmp_path):
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = {"model_type": "t5", "d_model": 8, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1, "vocab_size": 9}
    config = transformers.Blip2Config(vision_config=tower, qformer_config=tower | {"vocab_size": 9}, text_config=text)
    transformers.Blip2ForConditionalGeneration(config).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="encoder-decoder"):
        load_model(str(tmp_path), current_revision(str(tmp_path)), torch.float32)


def test_a_prompt_runs_once_and_a_finished_caption_no_more(tmp_path):
    case, fed = Case(save("smolvlm", tmp_path), IMAGES), []
    policy = case.policy()
    policy.ban[policy.tokenizer.end_token] = 3.0
    policy.path.language_model.norm.register_forward_hook(lambda _, __, output: fed.append(output.shape[1]))
    tokens = policy.sample(case.features, 4, 8).tokens
    prompts, *steps, scored = fed
    assert prompts == case.features[INPUTS].vectors.shape[:2].numel()
    assert steps == (tokens[..., 1:] >= 0).sum((0, 1)).tolist() and steps[-1] < steps[0] and scored <= sum(steps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_captions_may_have_hundreds_of_tokens(dtype, tmp_path, monkeypatch):
    case = Case(save("qwen", tmp_path), IMAGES[:2])
    monkeypatch.setattr(pretrained, "fastest_dtype", lambda: dtype)
    policy = case.policy()
    policy.ban[policy.tokenizer.end_token] = -torch.inf
    with torch.no_grad():
        tokens, by_steps = Policy.sample(policy, case.features, 2, 200)
    assert tokens.shape == (2, 2, 200)
    tolerance = 1e-4 if dtype == torch.float32 else 0.02
    assert (by_steps - policy.score(case.features, tokens)).norm() < tolerance * by_steps.norm()


def test_the_towers_attention_is_the_usual_one():
    query, key, value = torch.randn(3, 2, 4, 9, 8).bfloat16()
    attended, _ = attention_by_head(torch.nn.Identity(), query, key, value, None, is_causal=False, scaling=0.3)
    expected = torch.nn.functional.scaled_dot_product_attention(query.float(), key.float(), value.float(), scale=0.3)
    assert_close(attended.float(), expected.transpose(1, 2), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("with_gradient", [False, True])
def test_the_faster_tower_gives_the_same_vectors(with_gradient):
    model = tiny_model().eval()
    tower = model.get_encoder("image")
    pixels = torch.randn(2, 3, tower.config.image_size, tower.config.image_size)
    with torch.set_grad_enabled(with_gradient):
        expected = tower(pixels)[0]
        speed_up_tower(model)
        assert any(isinstance(module, LinearWithGelu) for module in tower.modules())
        assert_close(tower(pixels)[0], expected, atol=1e-5, rtol=1e-5)


def test_bf16_gives_nearly_the_scores_and_gradients_of_fp32(case, monkeypatch):
    exact = case.policy()
    monkeypatch.setattr(pretrained, "fastest_dtype", lambda: torch.bfloat16)
    rounded = case.policy()
    rounded.load_state_dict(exact.state_dict())
    tokens, scores = rounded.sample(case.features, 3, 5)
    expected = exact.score(case.features, tokens)
    assert (scores - expected).norm() < 0.02 * expected.norm()
    ours, theirs = (
        torch.cat([part.flatten() for part in torch.autograd.grad(values.sum(), trained(owner))])
        for values, owner in ((scores, rounded), (expected, exact))
    )
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


def test_captions_of_one_token_are_scored_by_the_prompt_alone(case):
    policy = case.policy()
    tokens, scores = policy.sample(case.features, 2, 1)
    assert_close(scores, policy.score(case.features, tokens))
    assert_close(scores, policy.score(case.features, tokens.repeat(1, 1, 2))[..., :1])


@pytest.mark.parametrize("length_penalty", [0.0, 0.6, 1.5])
def test_refilled_beams_give_the_captions_of_generate(length_penalty, tmp_path):
    images = [Image.new("RGB", (32, 32), tuple(rgb)) for rgb in np.random.default_rng(0).integers(256, size=(12, 3))]
    case = Case(save("smolvlm", tmp_path), images)
    policy = case.policy()
    model, tokenizer = case.library(policy), policy.tokenizer
    policy.ban[tokenizer.end_token] = boost = 2.5  # so that beams end at different steps
    settings = DecodeSettings(3, max_length=7, length_penalty=length_penalty, refill_beams=True)
    options = {"eos_token_id": tokenizer.end_token, "pad_token_id": 0, "suppress_tokens": tokenizer.banned}
    options |= {"num_beams": 3, "length_penalty": length_penalty, "early_stopping": "never", "max_new_tokens": 7}
    options |= {"sequence_bias": [[[tokenizer.end_token], boost]], "renormalize_logits": True}
    theirs = [
        tokenizer.content(model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :].tolist())
        for inputs in map(case.prompter.inputs, images)
    ]
    assert list(map(tokenizer.content, decode(policy, case.features, settings).tolist())) == theirs
    if length_penalty > 1:
        unfilled = decode(policy, case.features, settings.changed({"refill_beams": False}))
        assert list(map(tokenizer.content, unfilled.tolist())) != theirs

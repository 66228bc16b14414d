"""A small SmolVLM with random weights and a tokenizer of bytes, which needs no download."""

from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTROL_TOKENS = ["<pad>", "<start>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
CHAT_TEMPLATE = (
    "<start>{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}{{ part.text or '<image>' }}"
    "{% endfor %}<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
TRANSFORMER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGE_SIDE, PATCH_SIDE, IMAGE_TOKENS = 32, 8, 4


def tiny_tokenizer(control_tokens: list[str] = CONTROL_TOKENS, **names: Any) -> Any:
    tokens = [*control_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(control_tokens)
    return transformers.TokenizersBackend(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<pad>", **names)


def tiny_processor() -> Any:
    side = {"longest_edge": IMAGE_SIDE}
    images = transformers.Idefics3ImageProcessor(size=side, max_image_size=side)
    return transformers.Idefics3Processor(images, tiny_tokenizer(), IMAGE_TOKENS, chat_template=CHAT_TEMPLATE)


def tiny_model() -> Any:
    config = transformers.Idefics3Config(
        vision_config=TRANSFORMER | {"image_size": IMAGE_SIDE, "patch_size": PATCH_SIDE, "initializer_range": 0.2},
        text_config=TRANSFORMER
        | {"model_type": "llama", "vocab_size": 272, "pad_token_id": 0, "initializer_range": 0.2},
        image_token_id=CONTROL_TOKENS.index("<image>"),
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # the same weights at every load
        return transformers.Idefics3ForConditionalGeneration(config)

"""Small models of several families with random weights, saved as a user's folder would hold them."""

import torch
import transformers

from captionrl.pretrained.tiny import TRANSFORMER, tiny_model, tiny_processor, tiny_tokenizer

TEXT = TRANSFORMER | {"vocab_size": 272, "initializer_range": 0.2, "pad_token_id": 0, "num_key_value_heads": 1}
TOWER = TRANSFORMER | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}


def template(image):
    return (
        "{% for turn in messages %}{{ turn.role }}:{% for part in turn.content %}{{ part.text or '" + image + "' }}"
        "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def llava(**text):
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    processor = transformers.LlavaProcessor(
        images,
        tiny_tokenizer(["<pad>", "<end>", "<image>"]),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("<image>"),
    )
    tower = TOWER | {"model_type": "clip_vision_model"}
    config = transformers.LlavaConfig(vision_config=tower, text_config=TEXT | text, image_token_index=2)
    return transformers.LlavaForConditionalGeneration(config), processor


def qwen():
    """Its prompts differ in length with the image's size, and each place has three positions."""
    marks = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    images = transformers.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 256, "longest_edge": 9999})
    processor = transformers.Qwen2VLProcessor(
        images,
        tiny_tokenizer(["<pad>", "<end>", *marks]),
        transformers.Qwen2VLVideoProcessor(),
        chat_template=template("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
    config = transformers.Qwen2VLConfig(
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 8},
        text_config=TEXT | {"rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 1},
        image_token_id=2,
        video_token_id=3,
        vision_start_token_id=4,
        vision_end_token_id=5,
    )
    return transformers.Qwen2VLForConditionalGeneration(config), processor


def blip():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dog", "cat", "runs", "red", "on", "the"]
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(words)})
    processor = transformers.BlipProcessor(transformers.BlipImageProcessor(size={"height": 32, "width": 32}), tokenizer)
    text = TRANSFORMER | {"vocab_size": 13, "bos_token_id": 12, "sep_token_id": 3, "initializer_range": 0.3}
    config = transformers.BlipConfig(vision_config=TOWER, text_config=text | {"hidden_dropout_prob": 0.3})
    return transformers.BlipForConditionalGeneration(config), processor


FAMILIES = {  # and whether each takes the fast path
    "smolvlm": (lambda: (tiny_model(), tiny_processor()), True),
    "llava": (lambda: llava(model_type="llama"), True),
    "qwen": (qwen, True),
    "blip": (blip, False),
    "sliding-window": (lambda: llava(model_type="mistral", sliding_window=12), False),
}


def save(name, folder):
    torch.manual_seed(0)
    for part in FAMILIES[name][0]():
        part.save_pretrained(folder)
    return folder

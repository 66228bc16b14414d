"""Pretrained vision-language models of transformers: loading one, encoding images for it, and training it."""

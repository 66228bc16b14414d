"""An exported model's README: what it is, what it was trained on, its scores, and how to use it."""

import re
from importlib import metadata
from pathlib import Path

import jinja2
import yaml

from captionrl.checkpoint import MODEL_FILE, Checkpoint
from captionrl.pretrained.encoder import LONGEST_SIDE
from captionrl.pretrained.policy import PRETRAINED
from captionrl.runtime.plugins.parts import is_users
from experiments.training.folders import StageFolder, kept_start
lazy from captionrl.pretrained.merging import unsupported_settings

TEMPLATE = Path(__file__).with_name("card.md")


def model_card(model: Checkpoint, checkpoint: Path, name: str) -> str:
    """It names data and models without their folders, since a card is written to be published."""
    folder, policy, encoder = StageFolder(checkpoint.parent), model.networks["decoder"], model.encoder
    is_stage = checkpoint.name == MODEL_FILE
    result = (is_stage and folder.result()) or {}
    is_pretrained, is_local = policy.settings.use == PRETRAINED, Path(encoder.name).is_absolute()
    header = {"pipeline_tag": "image-to-text", "tags": ["captionrl", "image-captioning"]}
    if is_pretrained and "/" in encoder.name and not is_local:
        header["base_model"] = encoder.name
    template = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    template.filters |= {"code": _as_code, "literal": repr}
    rewards = model.config.get("rewards") or {}
    return template.from_string(TEMPLATE.read_text("utf-8")).render(
        header=yaml.safe_dump(header, sort_keys=False),
        name=name,
        version=metadata.version("captionrl"),
        encoder=Path(encoder.name).name if is_local else encoder.name,
        decoder=Path(policy.settings.use).name,
        is_users=is_users(policy.settings.use),
        is_pretrained=is_pretrained,
        has_chat=is_pretrained and policy.prompter.has_chat_template,
        is_blip=is_pretrained and policy.prompter.is_blip,
        prompt=encoder.prompt,
        longest_side=encoder.image_size or LONGEST_SIDE,
        caveat=transformers_caveat(model),
        data=Path(model.config["data"]).name,
        splits={split: len(images) for split, images in model.seen.splits.items()} if model.seen else {},
        rewards=[f"{reward} × {term['weight']}" for reward, term in rewards.items() if term and term["weight"]],
        kept_start=kept_start(result),
        max_length=model.decode and model.decode.max_length,
        transformers_version=is_pretrained and metadata.version("transformers"),
        seed=model.config["seed"],
        scores=result.get("val", {}),
    )


def transformers_caveat(model: Checkpoint) -> str:
    assert model.decode is not None
    if model.networks["decoder"].settings.use != PRETRAINED or not (settings := unsupported_settings(model.decode)):
        return ""
    return f"transformers decodes without {' and '.join(settings)}, so its captions may differ from Captioner's."


def _as_code(text: str) -> str:
    """A Markdown code span that holds any text as it is, also in a table."""
    text = " ".join(str(text).split()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"

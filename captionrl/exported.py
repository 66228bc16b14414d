"""A model as a folder to pass on: safetensors and JSON, with none of the paths and image digests of its training."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

lazy import huggingface_hub
lazy from safetensors import SafetensorError
lazy from safetensors.torch import load_file, save_file

from captionrl.checkpoint import EXPORT_FILE, Checkpoint
from captionrl.errors import UserError
from captionrl.formats import FORMAT_VERSIONS, check_format
from captionrl.pretrained.loading import current_revision
from captionrl.pretrained.policy import PRETRAINED
from captionrl.runtime.files import file_digest, write_json
from captionrl.runtime.plugins.parts import is_users
from captionrl.runtime.progress import notice
lazy from captionrl.pretrained.merging import save_merged

WEIGHTS_FILE = "captionrl.safetensors"
ENCODER_FILE = "encoder"  # with the suffix of the user's file of weights, by which timm knows its format
USED_NETWORKS = ("decoder", "sentence_policy", "ren")  # by captioning and by `explain`
HUB_ID = re.compile(r"(?!runs/)\w[\w.-]*/\w[\w.-]*")


def write_exported(model: Checkpoint, folder: Path) -> None:
    """Into an empty folder."""
    assert model.decode is not None
    stored = model.to_dict()
    networks = {name: entry for name, entry in stored["networks"].items() if name in USED_NETWORKS}
    weights = {name: entry.pop("weights") for name, entry in networks.items()}
    settings, encoder = networks["decoder"]["settings"], stored["encoder"]
    if settings["use"] == PRETRAINED:
        save_merged(model.networks["decoder"], model.decode, folder)
        del weights["decoder"]
        settings["options"] |= {"model": None, "revision": None}  # the folder itself, wherever it will lie
        encoder |= {"name": None, "weights_digest": None}
    elif is_users(settings["use"]):
        settings["use"] = Path(settings["use"]).name
        for key, value in settings["options"].items():
            if isinstance(value, str) and value.startswith(("/", "~")):
                settings["options"][key] = name = Path(value).name
                notice(f"decoder.{key} is exported as {name}. That file must lie in the folder where the model is run.")
    if encoder["weights"] and encoder["weights_digest"]:
        source = Path(encoder["weights"])
        encoder["weights"] = shutil.copyfile(source, folder / f"{ENCODER_FILE}{source.suffix}").name
    # Copies, since safetensors refuses tied weights.
    tensors = {
        f"{network}.{name}": tensor.contiguous().clone()
        for network in weights
        for name, tensor in weights[network].items()
    }
    save_file(tensors, folder / WEIGHTS_FILE)
    record = {"format": FORMAT_VERSIONS["export"], "weights_digest": file_digest(folder / WEIGHTS_FILE)}
    record |= {"networks": networks, "encoder": encoder, "decode": stored["decode"], "vocabulary": stored["vocabulary"]}
    write_json(folder / EXPORT_FILE, record)
    for file in folder.glob("*.safetensors"):  # the library lets only their owner read them
        shutil.copymode(folder / EXPORT_FILE, file)


def load_for_captioning(source: Path, decoder: str | None = None) -> Checkpoint:
    """From a stage's folder, a checkpoint, an exported folder, or the hub id of one."""
    if HUB_ID.fullmatch(source.as_posix()) and not source.parent.exists():
        source = _downloaded(source.as_posix())
    if not (source / EXPORT_FILE).exists():
        return Checkpoint.load(source, decoder)
    return Checkpoint.from_dict(_read_exported(source.resolve()), source, decoder)


def _read_exported(folder: Path) -> dict[str, Any]:
    """In the layout of a checkpoint."""
    try:
        stored: dict[str, Any] = dict(json.loads((folder / EXPORT_FILE).read_bytes()))
        check_format("export", stored.get("format"), folder)
        if file_digest(folder / WEIGHTS_FILE) != stored["weights_digest"]:
            raise UserError(f"{folder / WEIGHTS_FILE} is damaged. Copy or export the model again.")
        for entry in stored["networks"].values():
            entry["weights"] = {}
        for key, tensor in load_file(folder / WEIGHTS_FILE).items():
            network, _, name = key.partition(".")
            stored["networks"][network]["weights"][name] = tensor
        policy, encoder = stored["networks"]["decoder"], stored["encoder"]
        if policy["settings"]["use"] == PRETRAINED:
            revision = current_revision(str(folder))
            policy["settings"]["options"] |= {"model": str(folder), "revision": revision}
            policy["weights"] = None
            encoder |= {"name": str(folder), "weights_digest": revision}
        if encoder["weights"] and encoder["weights_digest"]:
            encoder["weights"] = str(folder / Path(encoder["weights"]).name)
    except (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError, SafetensorError) as error:
        raise UserError(f"{folder} is incomplete or damaged ({error}). Copy or export the model again.") from error
    return stored | {"config": {}}


def _downloaded(hub_id: str) -> Path:
    try:
        # First the small file alone, so that a model of another kind is refused before its weights come.
        revision = Path(huggingface_hub.hf_hub_download(hub_id, EXPORT_FILE)).parent.name
        return Path(huggingface_hub.snapshot_download(hub_id, revision=revision))
    except Exception as error:  # the hub's client passes on whatever the network raised
        reason = " ".join(str(error).split())[:200]
        raise UserError(
            f"There is no {hub_id} here, and the hub gave no exported model of that name: {reason}"
        ) from error

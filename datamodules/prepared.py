"""A data set that has been read and tokenised, with the feature store for its images."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from captionrl.encoders import PATCHES, READY, EncoderSpec
from captionrl.errors import unknown
from captionrl.images.seen import SeenImages
from captionrl.pretrained.loading import current_revision, locate
from captionrl.runtime.files import value_digest
from captionrl.runtime.in_use import InUse
from captionrl.runtime.precision import AUTO, BF16, FULL, has_bf16
from captionrl.runtime.settings import require_range
from datamodules.annotations.entries import count, first_few
from datamodules.corpus import Corpus
from datamodules.features.store import FeatureStore
from datamodules.records import ImageFiles
from datamodules.shards.unpacking import IN_USE_FILE, UNPACKED
from datamodules.sources.dataset import DEFAULT_CACHE_DIR, DEFAULT_SCENE_COUNT, existing_path, load_dataset
from datamodules.sources.downloads import ARCHIVES
from datamodules.sources.scenes import SCENES, write_scenes
from datamodules.sources.splits import images_to_split, missing_splits

DEFAULT_PROMPT = "Describe this image in one sentence."


@dataclass
class DataSettings:
    data: str = SCENES  # scenes, flickr8k, flickr30k, coco, or a path
    features: str | None = None  # ready features, where they do not lie beside the annotations
    encoder: str = PATCHES  # or a timm name
    encoder_weights: str | None = None  # a file, or "random"
    encoder_precision: str = FULL  # or bf16-mixed, or auto
    model: str | None = None  # a pretrained vision-language model's hub id or folder, in place of the encoder
    revision: str | None = None  # of that model on the hub; by default the latest
    prompt: str = DEFAULT_PROMPT
    image_size: int | None = None
    grid_size: int | None = None
    min_count: int | None = None  # 5, or less if that would leave many of the training words unknown
    scene_count: int = DEFAULT_SCENE_COUNT
    cache_dir: str = DEFAULT_CACHE_DIR

    def __post_init__(self) -> None:
        require_range(self, "grid_size", "min_count", low=1)
        require_range(self, "image_size", low=16, high=4096)
        require_range(self, "scene_count", low=8, high=1_000_000)
        if self.encoder_precision not in (AUTO, FULL, BF16):
            raise unknown("encoder_precision", self.encoder_precision, (AUTO, FULL, BF16))

    def encoder_spec(self) -> EncoderSpec:
        if self.model:
            model = locate(self.model)
            revision = self.revision or current_revision(model)
            return EncoderSpec(model, weights_digest=revision, image_size=self.image_size, prompt=self.prompt)
        spec = EncoderSpec(self.encoder, image_size=self.image_size, grid_size=self.grid_size)
        return spec.with_weights(self.encoder_weights)


class PreparedData:
    def __init__(self, settings: DataSettings, scored: str | None = None) -> None:
        self.settings, self.cache_dir = settings, Path(settings.cache_dir).expanduser()
        spec = settings.encoder_spec()
        source = str(write_scenes(self.cache_dir, settings.scene_count)) if settings.data == SCENES else settings.data
        dataset = load_dataset(source, self.cache_dir, Path(settings.features) if settings.features else None, scored)
        self.dataset = dataset
        is_unpacked = dataset.images[0].path.is_relative_to(self.cache_dir.absolute() / UNPACKED)
        self._mark = InUse(self.cache_dir / UNPACKED / IN_USE_FILE) if is_unpacked else None
        self.images, self.digests, self.notices = dataset.images, dataset.digests, dataset.notices
        if dataset.ready_features:
            # One file may hold many images. Each set of files has its own store, since widths differ between them.
            spec = EncoderSpec(READY, weights_digest=value_digest(sorted(set(self.digests))))
            self.digests = [value_digest([d, image.id]) for d, image in zip(self.digests, self.images, strict=True)]
        self.spec = replace(spec, bf16=True) if self._extracts_in_bf16(spec) else spec
        self.store = FeatureStore.for_encoder(self.cache_dir, self.spec)

    def _extracts_in_bf16(self, spec: EncoderSpec) -> bool:
        """Each precision has its own store. `auto` takes one that exists, so that nothing is extracted twice."""
        if spec.name in (PATCHES, READY) or spec.prompt is not None:
            return False
        if self.settings.encoder_precision != AUTO:
            return self.settings.encoder_precision == BF16
        in_bf16, in_full = (FeatureStore.for_encoder(self.cache_dir, replace(spec, bf16=use)) for use in (True, None))
        return bool(in_bf16.encoder) or (not in_full.encoder and has_bf16())

    @property
    def source(self) -> str:
        """The `data` setting, with a path made absolute so that it works from any folder."""
        named = self.settings.data in (SCENES, *ARCHIVES)
        return self.settings.data if named else str(existing_path(self.settings.data))

    @property
    def encoder(self) -> EncoderSpec:
        """The encoder's spec. Once any features have been extracted, it includes the image transform."""
        return replace(self.store.encoder or self.spec, weights=self.spec.weights)

    @property
    def files(self) -> ImageFiles | None:
        if self.spec.name == READY:
            return None
        return ImageFiles([image.path for image in self.images], self.digests, self.cache_dir)

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus.load(self.images, self.settings.min_count, self.cache_dir)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything about the data that could change a result, and not with where the files lie."""
        text = [self.corpus.digest, asdict(self.corpus.vocabulary)]
        # What the machine chose does not count, so that a login node finds the stages that a GPU's node trained.
        encoder = [replace(self.spec, bf16=None).identity(), self.settings.encoder_precision]
        return value_digest([text, encoder, self.digests, [image.id for image in self.images]])

    @property
    def seen(self) -> SeenImages:
        """What a model that trains on this data has seen."""
        return SeenImages.of(self.dataset.contents, [image.split for image in self.images])

    def as_split_for(self, seen: SeenImages) -> PreparedData:
        """The data with the splits that a trained model used, even if its files have been moved or renamed since."""
        dataset, splits = self.dataset, [image.split for image in self.images]
        if "train" in splits:  # a test-only data set has no splits that we chose
            drawn_splits = ("train", *missing_splits(dataset.given_splits))
            for image in images_to_split(dataset.given_splits):
                known = [split for split in seen.splits_of(dataset.contents[image]) if split in drawn_splits]
                splits[image] = known[0] if known else splits[image]
        leaked = [i for i, split in enumerate(splits) if seen.leaked_into(dataset.contents[i], split)]
        for image in leaked:
            splits[image] = "train"
        if splits == [image.split for image in self.images]:
            return self
        data = copy.copy(self)
        data.corpus = self.corpus
        data.images = [replace(image, split=split) for image, split in zip(self.images, splits, strict=True)]
        data.notices = [line for line in self.notices if not line.startswith("The data has no")]
        if leaked:
            names = first_few([dataset.names[image] for image in leaked])
            data.notices.append(f"Left out {count(len(leaked), 'held-out image')} that the model trained on: {names}.")
        else:
            data.notices.append("The images keep the splits that they had when the model was trained.")
        return data

    def split_digest(self, name: str) -> str:
        """Changes when one of the split's images does."""
        return value_digest([[self.images[i].id, self.digests[i]] for i in self.split(name)])

    def input_files(self) -> list[Path]:
        return [*self.dataset.annotation_files, *(image.path for image in self.images)]

    def split(self, name: str) -> Sequence[int]:
        return [i for i, image in enumerate(self.images) if image.split == name]

"""Captions a list of images, and writes the results file that a test server takes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from captionrl.errors import UserError
from captionrl.runtime.files import atomic_write, write_json
from datamodules.sources.image_lists import listed_images, results_name
from experiments.evaluation.inference import load_captioner


def caption_list(run: Path, paths: Sequence[Path], overrides: Mapping[str, Any], output: Path | None) -> Path:
    """`paths` is the list, and then perhaps its images' folder. An image that cannot be read gets an empty caption."""
    listing, *folders = paths
    if len(folders) > 1 or not all(folder.is_dir() for folder in folders):
        raise UserError(f"After the list {listing}, name only the folder that holds its images.")
    images, output = listed_images(listing, folders[0] if folders else None), output or Path(results_name(listing))
    if output.exists():
        raise UserError(f"There already is {output}. Remove it, or name another file with -o.")
    with atomic_write(output):  # so that a folder that cannot be written shows before hours of work
        pass
    output.unlink()
    results = list(load_captioner(run, overrides).candidates_each(list(images.values()), progress=len(images) >= 8))
    captions = ["" if isinstance(result, UserError) else result[0] for result in results]
    write_json(output, [{"image_id": image, "caption": text} for image, text in zip(images, captions, strict=True)])
    if failures := [str(result) for result in results if isinstance(result, UserError)]:
        raise UserError("\n".join([*failures, f"These images have empty captions in {output}."]))
    return output

import numpy as np
import torch
from torch.testing import assert_close

from datamodules.features import device_level
from datamodules.features.device_level import DeviceLevel
from experiments import build


def test_it_gives_the_batches_that_the_file_gives(tiny, tmp_path, monkeypatch):
    """Of images with different numbers of regions."""
    folder, rng = tmp_path / "data", np.random.default_rng(0)
    folder.mkdir()
    for number in range(30):
        np.save(folder / f"{number}.npy", rng.standard_normal((2 + number % 3, 4)).astype(np.float16))
    (folder / "captions.csv").write_text("image,caption\n" + "".join(f"{n}.jpg,a dog {n}\n" for n in range(30)))
    _, data = build("pretrain-xe", tiny | {"data": str(folder)})
    reader, images = data.reader.levels["grid"], data.splits["train"]
    monkeypatch.setattr(device_level, "IMAGES_PER_COPY", 2)
    kept = DeviceLevel(reader, images, torch.device("cpu"))
    batches = [[image] for image in images] + [rng.choice(images, 4).tolist() for _ in range(10)]
    assert_close([kept.read(batch) for batch in batches], [reader.read(batch) for batch in batches], atol=0, rtol=0)
    assert any(kept.read(batch).mask is not None for batch in batches)


def test_the_loader_gives_the_same_batches_from_the_device(tiny, monkeypatch):
    _, data = build("pretrain-xe", tiny)
    from_file = [batch.features for batch in data.train_dataloader()]
    monkeypatch.setattr("datamodules.datamodule.fits_on", lambda *_: True)
    loader = data.train_dataloader()
    assert isinstance(loader.dataset.levels["grid"], DeviceLevel)
    assert_close([batch.features for batch in loader], from_file, atol=0, rtol=0)

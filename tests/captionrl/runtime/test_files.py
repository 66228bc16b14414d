import errno
import resource

import pytest
import torch

from captionrl.runtime.files import atomic_write


def test_a_save_that_runs_out_of_room_names_the_file_and_keeps_the_old_one(tmp_path):
    path, limits = tmp_path / "model.ckpt", resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_bytes(b"earlier")
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError) as failure, atomic_write(path) as file:
            torch.save(torch.zeros(100_000), file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (failure.value.errno, failure.value.filename) == (errno.EFBIG, str(path))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]

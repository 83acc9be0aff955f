from etils import epath

from pdisco_jax.data.folders.listing import files_under, photos_among
from pdisco_jax.runtime.outputs import OutputFolder
from tests.layouts import jpeg, write_photos


def test_a_picture_that_we_drew_is_no_photo_and_its_namesake_is_one(tmp_path):
    root = epath.Path(write_photos(tmp_path, ["a.jpg", "birds/similar.jpg"]))
    OutputFolder(root).write("similar.jpg", jpeg())
    assert photos_among(list(files_under(root))) == [root / "a.jpg", root / "birds/similar.jpg"]

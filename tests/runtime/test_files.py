import subprocess
import sys
import threading

from etils import epath

from pdisco_jax.data.images.files import ImageFile, digests
from pdisco_jax.runtime.files import remove_dead_drafts


def test_a_dead_draft_goes_and_the_users_own_file_stays(tmp_path):
    dies = (
        "import os, sys; from etils import epath; from pdisco_jax.runtime.files import atomically\n"
        "with atomically(epath.Path(sys.argv[1])) as x: x.write_text('a'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", dies, tmp_path / "dead"], check=True)
    assert any(tmp_path.glob(".dead.*.partial"))
    (tmp_path / ".mine.partial").touch()
    remove_dead_drafts(epath.Path(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == [".mine.partial"]


def test_files_are_hashed_side_by_side_and_once():
    both, reads = threading.Barrier(2, timeout=5), []

    def read():
        reads.append(both.wait())
        return b""

    files = [ImageFile(name, read) for name in "ab"]
    assert digests(files) == digests(files)
    assert len(reads) == 2

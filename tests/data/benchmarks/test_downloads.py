"""Downloads, from a server on loopback."""

import dataclasses
import functools
import hashlib
import http.server
import io
import tarfile
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdisco_jax import cli
from pdisco_jax.data.benchmarks import downloads
from pdisco_jax.data.sources import open_dataset
from pdisco_jax.runtime.errors import UserError
from tests.helpers import DATA, TINY
from tests.layouts import write_cub, write_ood


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder that stands in for every host. Calling the fixture points the downloads at its files."""
    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("PDISCO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def local(download):
        file = folder / download.file_name
        digest = hashlib.md5(file.read_bytes() if file.exists() else b"").hexdigest()
        url = f"http://127.0.0.1:{server.server_port}/{file.name}"
        return dataclasses.replace(download, url=url, checksum=f"md5:{digest}")

    def publish(files):
        for name, source in files.items():
            if name.endswith(".tgz") and not isinstance(source, bytes):
                with tarfile.open(folder / name, "w:gz") as archive:
                    archive.add(source, source.name)
            else:
                (folder / name).write_bytes(source if isinstance(source, bytes) else source.read_bytes())
        table = {name: tuple(map(local, listed)) for name, listed in downloads.DOWNLOADS.items()}
        monkeypatch.setattr(downloads, "DOWNLOADS", table)
        return folder

    yield publish
    server.shutdown()
    server.server_close()


def test_cub_is_fetched_once(served, tmp_path):
    (masks := tmp_path / "source/segmentations").mkdir(parents=True)
    cub = write_cub(tmp_path / "source/CUB_200_2011")
    folder = served({"CUB_200_2011.tgz": cub, "segmentations.tgz": masks})
    assert cli.main(["download", "cub", f"--config.model.backbone={TINY}"]) == 0
    for file in folder.iterdir():
        file.unlink()
    assert open_dataset("cub").fingerprint() == open_dataset(str(cub)).fingerprint()


def test_flowers_come_with_their_masks(served):
    source = DATA / "masks/flowers-102"
    lists = {name: source / name for name in ("imagelabels.mat", "setid.mat")}
    served(lists | {"102flowers.tgz": source / "jpg", "102segmentations.tgz": source / "segmim"})
    assert open_dataset("flowers").test[0].foreground().any()


def test_the_ood_split_list_is_fetched_where_the_folder_lacks_it(served, tmp_path):
    listing = write_ood(tmp_path / "ood") / downloads.OOD_SPLIT.file_name
    served({listing.name: listing})
    listing.unlink()
    assert len(open_dataset(str(tmp_path / "ood")).test) == 1


def test_a_wrong_checksum_or_a_missing_file_leaves_nothing(served, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "_RETRIES", 0)
    folder = served({"CUB_200_2011.tgz": b"right"})
    (folder / "CUB_200_2011.tgz").write_bytes(b"wrong")
    for name, reason in (("cub", "MD5 hash"), ("flowers", "404")):
        with pytest.raises(UserError, match=f"Cannot download .*{reason}"):
            downloads.fetch(name)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.name != ".lock"]


def test_a_failed_download_is_tried_again(served, monkeypatch):
    (file := served({downloads.OOD_SPLIT.file_name: b"right"}) / downloads.OOD_SPLIT.file_name).write_bytes(
        b"cut"
    )
    monkeypatch.setattr("pooch.core.time", types.SimpleNamespace(sleep=lambda _: file.write_bytes(b"right")))
    assert (downloads.fetch("partimagenet_ood") / file.name).read_bytes() == b"right"


def test_an_archive_cannot_unpack_outside_its_folder(served, tmp_path):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("../../escaped"))
    served({"CUB_200_2011.tgz": file.getvalue()})
    with pytest.raises(UserError, match="Cannot unpack"):
        downloads.fetch("cub")
    assert not list(tmp_path.rglob("escaped"))


def test_processes_that_start_together_download_once(served, tmp_path):
    (masks := tmp_path / "source/segmentations").mkdir(parents=True)
    served({"CUB_200_2011.tgz": write_cub(tmp_path / "source/CUB_200_2011"), "segmentations.tgz": masks})
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(downloads.fetch, ["cub"] * 4))
    assert sorted(path.name for path in folder.glob("[!.]*")) == ["CUB_200_2011", "segmentations"]

"""Names from tables and annotation tools find their own photos, and no others."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdisco_jax import UserError
from pdisco_jax.data.folders import names as module
from pdisco_jax.data.folders.names import match_names


def matched(photos, names, source="labels"):
    places = match_names(photos, names, [source] * len(names), "row")
    return [None if place is None else names[place] for place in places]


@pytest.mark.parametrize(
    ("photo", "name"),
    [
        ("IMG 0001.jpg", "/data/upload/3/0a1b2c3d-IMG_0001.jpg"),
        ("wing (2).jpg", "0a1b2c3d-wing_2.jpg"),
        ("papill\u00f3n.jpg", "0a1b2c3d-papill%C3%B3n.jpg"),
        ("papillo\u0301n.jpg", "PAPILL\u00d3N"),
        ("p2.jpg", "p2_jpg.rf.00000000000006a4f1c0e9b3d2a17788.jpg"),
        ("p2.jpg", "p2_mask"),
        ("007.jpg", "mask_7"),
        ("photos/1.jpg", "C:\\masks\\1.png"),
    ],
)
def test_a_name_that_a_tool_changed_finds_its_photo(photo, name):
    assert matched([photo, "other.jpg"], [name]) == [name, None]


@pytest.mark.parametrize(
    ("photos", "names"),
    [
        (["a/1.jpg", "b/1.jpg"], ["1.jpg"]),
        (["1.jpg"], ["a/1.jpg", "b/1.jpg"]),
        (["1.jpg", "1.png"], ["1"]),
        (["a b.jpg", "a (b).jpg"], ["0a1b2c3d-a_b.jpg"]),
    ],
)
def test_a_tie_is_refused(photos, names):
    with pytest.raises(UserError, match=r"may (mean|be of)"):
        matched(photos, names)


def test_a_table_that_is_named_after_a_split_means_that_folder():
    assert matched(["train/1.jpg", "test/1.jpg"], ["1.jpg"], "tables/train") == ["1.jpg", None]


PATHS = st.sets(st.tuples(st.sampled_from(["north", "south"]), st.sampled_from("ab"), st.sampled_from("123")))


@given(PATHS, PATHS)
def test_folders_that_conflict_are_never_matched(photos, names):
    shared = {(site, camera, "0") for site in ("north", "south") for camera in "ab"}  # shows the folders
    photos, names = (["/".join(path) for path in sorted(x | shared)] for x in (photos, names))
    found = matched([f"/home/me/{photo}.jpg" for photo in photos], [f"D:/field/{name}" for name in names])
    assert found == [f"D:/field/{photo}" if photo in names else None for photo in photos]


def test_the_work_grows_with_the_photos_and_not_with_their_namesakes(monkeypatch):
    def keys_read(sites):
        paths, calls = [f"site{n}/100MEDIA/IMG_{k}.JPG" for n in range(sites) for k in range(3)], []
        monkeypatch.setattr(module.Name, "key", property(lambda name: calls.append(1) or name.stem))
        monkeypatch.setattr(module.Name, "folders", property(lambda name: calls.append(1) or name[2]))
        assert matched(paths, paths[::-1]) == paths
        return len(calls)

    assert keys_read(400) <= 4.1 * keys_read(100)


def test_the_row_of_a_specimens_label_is_not_the_specimens():
    assert matched(["7.jpg"], ["7_label.jpg", "7.jpg"]) == ["7.jpg"]

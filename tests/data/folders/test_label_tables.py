"""A table of classes gives the same data however it was saved."""

import csv
import io
import tempfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pdisco_jax
from tests.layouts import write, write_photos

TRUTH = {"001.jpg": "m\u00e9sange", "002.JPG": "owl, barn", "003.jpg": "m\u00e9sange", "010.jpg": "owl, barn"}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), [*TRUTH, "011.jpg"])


def classes_of(data, split="train"):
    return {x.name: data.class_names[x.label] for x in getattr(data, split)}


@settings(max_examples=80)
@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252", "xlsx"]),
    separator=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    headings=st.sampled_from([None, ("image", "label"), (" File Name", "SPECIES "), ("photo", "Art")]),
    above=st.sampled_from([[], [["Birds, 2026"], []], [["sep=;"]]]),
    spelt=st.sampled_from(["{}", "C:\\photos\\{}", "./{} ", "number"]),
    is_reversed=st.booleans(),
    below=st.sampled_from([[], [["", ""], []], [["011.jpg", "NA"], ["gone.jpg", "jay"]]]),
)
def test_a_table_is_read_as_spreadsheets_save_it(
    photos, encoding, separator, ending, headings, above, spelt, is_reversed, below
):
    rows = [[int(x[:3]) if spelt == "number" else spelt.format(x.lower()), y] for x, y in TRUTH.items()]
    rows = above + [
        list(row[::-1] if is_reversed else row) for row in [*[headings] * bool(headings), *rows, *below]
    ]
    with tempfile.TemporaryDirectory() as folder:
        if encoding == "xlsx":
            book = openpyxl.Workbook()
            list(map(book.active.append, rows))
            book.save(path := Path(folder, "labels.xlsx"))
        else:
            csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=ending).writerows(rows)
            write(path := Path(folder, "labels.csv"), text.getvalue().encode(encoding))
        assert classes_of(pdisco_jax.dataset(photos, path)) == TRUTH


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,site,sex\n1,a,f\n2,a,m\n3,b,m", "Give --label-column: 'site', 'sex'"),
        ("file,class,species\n1,Aves,jay\n2,Aves,owl", "Give --label-column"),
        ("file,label\n1,jay\n1,owl", "two rows for 1 that differ"),
        ("file,label\n1,jay\n2,owl,barn", "more cells than headings for 2"),
        ("file,label\n1,Jay\n2,jay", "'Jay', 'jay'"),
        ("file,label\na.jpg,jay", "No cell of .* names a photo"),
        ("file,label,split\n1,jay,train\n2,owl,tset", "the split 'tset'"),
    ],
)
def test_a_doubtful_table_is_refused(photos, tmp_path, text, message):
    write(tmp_path / "labels.csv", text)
    with pytest.raises(pdisco_jax.UserError, match=message):
        pdisco_jax.dataset(photos, tmp_path / "labels.csv")


def test_a_column_is_chosen_and_another_gives_the_splits(photos, tmp_path):
    write(
        tmp_path / "t.csv",
        ",file,site,sex,Split\n1,002.jpg,a,f,train\n2,003.jpg,a,m,Train\n3,010.jpg,b,m,test",
    )
    data = pdisco_jax.dataset(photos, tmp_path / "t.csv", label_column="Sex")
    assert (classes_of(data), classes_of(data, "test")) == (
        {"002.JPG": "f", "003.jpg": "m"},
        {"010.jpg": "m"},
    )


@pytest.mark.parametrize("folders", [("train", "test"), ("part_1", "part_2"), ("", "")])
def test_a_table_beside_the_photos_is_asked_for(tmp_path, folders):
    names = [f"{folders[n > 3]}/a{n}.jpg".lstrip("/") for n in range(6)]
    write(
        write_photos(tmp_path, names) / "train.csv",
        "image,kind\n" + "".join(f"a{n}.jpg,{n % 2}\n" for n in range(4)),
    )
    with pytest.raises(pdisco_jax.UserError, match=r"give --labels .*train.csv"):
        pdisco_jax.dataset(tmp_path)
    data = pdisco_jax.dataset(tmp_path, tmp_path / "train.csv")
    assert (classes_of(data), data.test) == ({name: str(n % 2) for n, name in enumerate(names[:4])}, [])


def test_a_row_never_labels_its_namesake_in_another_folder(tmp_path):
    write(
        write_photos(tmp_path, ["a/1.jpg", "a/2.jpg", "b/2.jpg"]) / "t.csv", "b/1.jpg,x\na/2.jpg,y\nb/2.jpg,z"
    )
    assert classes_of(pdisco_jax.dataset(tmp_path, tmp_path / "t.csv")) == {"a/2.jpg": "y", "b/2.jpg": "z"}

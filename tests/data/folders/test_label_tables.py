"""A table of classes gives the same data however it was saved."""

import csv
import io
import logging
import tempfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pdisco_jax
from pdisco_jax.data.folders.label_tables import LabelTable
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
        ("file,species,length,species\n1,jay,3,oak\n2,owl,4,oak", r"'species \(column 2\)', .*\(column 4\)"),
        ("file,date\n1,2026-05-01\n2,2026-05-01\n3,2026-05-02", "Give --label-column: 'date'"),
        ("file,species,site\n1,,a\n2,,a\n3,,b", "Give --label-column: 'site'"),
        ("file,notes\n1,wet\n2,torn\n3,by the road", "Give --label-column: 'notes'"),
        ("file,jay,owl\n1,1,0\n2,1,1\n3,0,1", "Give --label-column: 'jay', 'owl'"),
        ("id,rank,label\n1,3,jay\n2,1,owl\n3,2,jay", "'id' or 'rank'. Give --photo-column"),
        (",specimen,label\n1,A7,jay\n2,B4,owl\n3,C1,jay", "Only the row numbers"),
        ('file,label,notes\n1,jay,"wet\n2,owl\n3,jay,a "b', "Line 2 .* quote that is not closed"),
        ("file,label,split,set\n1,jay,train,test\n2,owl,train,train", "split and set .* other splits"),
        ("file,label,site\n1,jay,a\nfile,site,label\n2,b,owl", "headings in another order"),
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


BIRDS = ("heron", "robin", "wren")


def read(folder, text, photos, **options):
    write(folder / "labels.csv", text)
    return LabelTable.read([folder / "labels.csv"], photos, **options)


@settings(max_examples=300)
@given(
    order=st.permutations(range(8)),
    first=st.sampled_from([0, 1, 5, 9000]),
    index=st.sampled_from([None, "", "index", "Unnamed: 0", "as R writes", "n", "id"]),
    counts_from=st.sampled_from([0, 1]),
    heading=st.sampled_from(["id", "photo", "specimen", "gbifID"]),
    extras=st.lists(st.sampled_from(["length", "taxon_id", "notes", "species"]), unique=True),
    names=st.sampled_from([BIRDS, ("\u03b1", "\u03b2", "\u22655")]),
    separator=st.sampled_from(",;\t"),
    is_quoted=st.booleans(),
    random=st.randoms(use_true_random=False),
)
def test_a_table_of_numbered_photos_is_read_as_meant_or_refused(
    order, first, index, counts_from, heading, extras, names, separator, is_quoted, random
):
    notes = ['"Old pond', 'a 5" gap', 'by the ditch"', "field", "two\nlines" if is_quoted else "wood"]
    cells = {
        "length": lambda n: random.randrange(12),
        "taxon_id": lambda n: n % 3,
        "notes": lambda n: random.choice(notes),
        "species": lambda n: f"plant{n % 2}",
    }
    columns = [(heading, [first + n for n in order]), ("species", [names[n % 3] for n in order])]
    columns += [(extra, list(map(cells[extra], order))) for extra in extras]
    random.shuffle(columns)
    if index is not None:
        columns.insert(0, (index, range(counts_from, counts_from + 8)))
    rows = [[x for x, _ in columns if x != "as R writes"], *zip(*(x for _, x in columns), strict=True)]
    if is_quoted:
        csv.writer(file := io.StringIO(), delimiter=separator).writerows(rows)
    text = file.getvalue() if is_quoted else "".join(separator.join(map(str, x)) + "\n" for x in rows)

    is_plain = index not in ("n", "id") and not {"length", "species"} & set(extras)
    with tempfile.TemporaryDirectory() as folder:
        try:
            classes = read(Path(folder), text, [f"{first + n}.jpg" for n in range(8)]).classes()
        except pdisco_jax.UserError:
            if is_plain:
                raise
        else:
            assert classes == [names[n % 3] for n in range(8)]


@pytest.mark.parametrize(
    ("headings", "row"),
    [
        ("id,scientific_name,taxon_id", lambda n: f"{n},{BIRDS[n % 3]},{400 + n % 3}"),
        ("image,heron,robin,wren", lambda n: f"{n}," + ",".join(str(float(n % 3 == x)) for x in range(3))),
        ('"file"\t"species"', lambda n: f'"{n - 9}"\t"{n}.jpg"\t"{BIRDS[n % 3]}"'),
    ],
)
def test_classes_get_their_names_from_inaturalist_one_hot_columns_and_r(tmp_path, headings, row):
    text, photos = "\n".join([headings, *map(row, range(10, 16))]), [f"{n}.jpg" for n in range(10, 16)]
    assert read(tmp_path, text, photos).classes() == [BIRDS[n % 3] for n in range(10, 16)]


def test_flags_settle_the_photos_column_and_one_hot_classes(photos, tmp_path):
    write(path := tmp_path / "t.csv", "id,rank,jay,owl,wet\n1,3,1,0,1\n2,1,0,1,1\n3,2,0,1,0")
    data = pdisco_jax.dataset(photos, path, photo_column="Rank", label_column="jay, owl")
    assert classes_of(data) == {"001.jpg": "owl", "002.JPG": "owl", "003.jpg": "jay"}


def test_a_repeated_heading_keeps_both_columns(tmp_path):
    table = read(tmp_path, "photo,species,species\na.jpg,jay,oak", ["a.jpg"])
    assert table.rows == [{"species (column 2)": "jay", "species (column 3)": "oak"}]
    assert table.classes("species (column 3)") == ["oak"]


def test_two_sheets_that_name_the_photos_are_refused(photos, tmp_path):
    book = openpyxl.Workbook()
    for sheet, label in ((book.active, "jay"), (book.create_sheet("Corrected"), "owl")):
        sheet.append(["001.jpg", label])
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(pdisco_jax.UserError, match="sheets 'Corrected' and 'Sheet'"):
        pdisco_jax.dataset(photos, tmp_path / "t.xlsx")


def test_the_log_shows_matched_rows_and_names_what_is_left_over(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pdisco_jax"), "propagate", True)
    text = "path,species\nnorth/1.jpg,jay\nsouth/1.jpg,fox\nsouth/2.jpg,fox"
    with caplog.at_level(logging.INFO, "pdisco_jax"):
        read(tmp_path, text, ["north/1.jpg", "north/2.jpg"]).log_matches()
    assert "north/1.jpg is its row north/1.jpg (species: jay)" in caplog.text
    assert "1 photos have no row: north/2.jpg" in caplog.text
    assert "2 rows name no photo: south/1.jpg, south/2.jpg" in caplog.text


def test_a_column_that_refers_to_a_few_other_photos_is_not_the_photos_own(tmp_path):
    text = "specimen,same_as,label\na,,jay\nb,,owl\nc,a.jpg,wren"
    assert read(tmp_path, text, ["a.jpg", "b.jpg", "c.jpg"]).classes() == ["jay", "owl", "wren"]


@pytest.mark.parametrize(
    "text",
    [
        "id,file,species,site\n1,2.jpg,owl,x,\n2,1.jpg,jay,y,",
        "id,label,image\n1,owl,/data/upload/1/0a1b2c3d-2.jpg\n2,jay,/data/upload/1/9f8e7d6c-1.jpg",
        "id,original,label\n1,2.dcm,owl\n2,1.dcm,jay",
        "url,label\nhttps://example.org/2.jpg?1545,owl\nhttps://example.org/1.jpg?9,jay",
        "id,label\n2.0,owl\n1.0,jay",
        '"file" "species"\n"1" "2.jpg" "owl"\n"2" "1.jpg" "jay"',
    ],
)
def test_names_are_found_as_other_programs_write_them(tmp_path, text):
    assert read(tmp_path, text, ["1.jpg", "2.jpg"]).classes() == ["jay", "owl"]


def test_tables_of_one_name_mean_their_own_folders(tmp_path):
    tables = [tmp_path / split / "_classes.csv" for split in ("train", "test")]
    for table, label in zip(tables, ("jay", "owl"), strict=True):
        write(table, f"filename,label\n1.jpg,{label}")
    assert LabelTable.read(tables, ["test/1.jpg", "train/1.jpg"]).classes() == ["owl", "jay"]

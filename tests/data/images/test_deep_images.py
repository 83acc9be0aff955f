"""Deep images show as a viewer shows them, and by one scale for a whole set."""

import io
import json
import shutil

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

import pdisco_jax
from pdisco_jax import UserError
from pdisco_jax.data.images.intensity import Scale
from pdisco_jax.data.images.photos import Photo, scale_of
from pdisco_jax.weights.loading import load_model
from tests.helpers import DATA, assert_close
from tests.layouts import jpeg, write

BRIGHT = np.array(Image.open(io.BytesIO(jpeg())))
BRIGHT[:4, :4] = 255
DARK = BRIGHT // 5
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def tiff(*pages):
    """Of pages that are each some values and their options."""
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for values, options in pages:
            writer.write(values, metadata=None, **options)
    return Photo("scan.tif", file.getvalue)


def shown_together(photos):
    scale = scale_of(photos)
    return [np.asarray(photo.with_intensity(scale).decode()).astype(int) for photo in photos]


@settings(max_examples=100)
@given(
    depth=st.sampled_from(
        [("u1", 1), ("u2", 4), ("u2", 16), ("u2", 257), ("i4", 64), ("f4", 1 / 255), ("f4", 16)]
    ),
    photometric=st.sampled_from(["rgb", "minisblack", "miniswhite"]),
    layout=st.sampled_from(["plain", "preview first", "pyramid", "tiled", "planes apart"]),
    has_profile=st.booleans(),
)
def test_a_dark_image_stays_dark_beside_a_bright_one(depth, photometric, layout, has_profile):
    dtype, factor = depth
    white = 1 if dtype == "f4" else np.iinfo(dtype).max
    if photometric == "miniswhite" or has_profile:  # Both describe the type's whole range.
        factor = white / 255
    expected = [x if photometric == "rgb" else x[..., 1] for x in (DARK, BRIGHT)]

    def saved(pixels):
        values = pixels.astype(float) * factor
        values = (white - values if photometric == "miniswhite" else values).astype(dtype)
        options = {"photometric": photometric, "iccprofile": PROFILE if has_profile else None}
        preview = values[::4, ::4], options | {"subfiletype": 1}
        if layout == "planes apart" and photometric == "rgb":
            return tiff((np.moveaxis(values, 2, 0), options | {"planarconfig": "separate"}))
        return {
            "preview first": lambda: tiff(preview, (values, options)),
            "pyramid": lambda: tiff((values, options | {"subifds": 1}), preview),
            "tiled": lambda: tiff((values, options | {"tile": (32, 32), "compression": "zlib"})),
        }.get(layout, lambda: tiff((values, options)))()

    for shown, pixels in zip(shown_together(list(map(saved, expected))), expected, strict=True):
        assert_close(shown, np.broadcast_to(np.atleast_3d(pixels), shown.shape), 1)


@pytest.mark.parametrize(
    "photo",
    [
        tiff((DARK * np.uint16(257), {"iccprofile": PROFILE})),
        tiff((DARK / np.float32(255), {"photometric": "rgb"})),
        tiff((DARK * np.uint16(16), {"bitspersample": 12})),
    ],
    ids=["profile", "floats", "packed"],
)
def test_a_dark_image_that_states_its_range_needs_no_company(photo):
    assert_close(shown_together([photo])[0], DARK, 1)


def test_channels_have_the_colours_that_imagej_or_ome_gives_them():
    backwards = np.moveaxis(BRIGHT, 2, 0)[::-1]
    tables = [np.outer(colour, np.arange(256)).astype(np.uint8) for colour in np.eye(3)[::-1]]
    colours = [0x0000FFFF, 0x00FF00FF, 0xFF0000FF - 2**32]
    for options in (
        {"imagej": True, "metadata": {"axes": "CYX", "mode": "composite", "LUTs": tables}},
        {
            "ome": True,
            "photometric": "minisblack",
            "metadata": {"axes": "CYX", "Channel": {"Color": colours}},
        },
    ):
        tifffile.imwrite(file := io.BytesIO(), backwards, **options)
        np.testing.assert_array_equal(Photo("stained.tif", file.getvalue).decode(), BRIGHT)


def test_a_jpeg_compressed_scan_is_read_past_its_preview():
    photo = tiff((BRIGHT[::4, ::4], {"subfiletype": 1}), (BRIGHT, {"compression": "jpeg"}))
    assert np.abs(np.asarray(photo.decode()).astype(int) - BRIGHT).mean() < 4


@pytest.mark.parametrize(
    ("second", "message"),
    [((BRIGHT[..., 0], {"photometric": "cfa"}), "raw file"), ((BRIGHT[..., 0], {}), "a stack of 2")],
)
def test_raw_files_and_several_pictures_are_refused(second, message):
    with pytest.raises(UserError, match=message):
        tiff((BRIGHT, {}), second).decode()


def test_an_image_far_brighter_than_the_scale_is_refused():
    photo = tiff((BRIGHT * np.uint16(257), {})).with_intensity(Scale(0, 4096, of_floats=False))
    with pytest.raises(UserError, match="the model's images had up to 4096"):
        photo.decode()


def write_12_bits(folder, dimmed=1):
    for photo in DATA.glob("format_2/photos/*/*.png"):
        values = np.asarray(Image.open(photo).convert("RGB")) // dimmed * np.uint16(16)
        write(folder / photo.parent.name / photo.name, imagecodecs.png_encode(values))
    return sorted(folder.glob("*/*.png"))


def test_a_model_keeps_the_scale_of_its_photos(tmp_path, pdisco):
    bright, dark = write_12_bits(tmp_path / "photos"), write_12_bits(tmp_path / "dark", dimmed=8)
    words = ["--from", DATA / "format_2/model", "--exact-copies", "--config.train.epochs=1"]
    pdisco("train", "--config=folder", *words, "--data", tmp_path / "photos", "--workdir", tmp_path / "run")
    pdisco("edit", tmp_path / "run", tmp_path / "named", "--name", "1=head")
    model = pdisco_jax.load(tmp_path / "named")
    assert model.model.intensity == Scale(0, 4096, of_floats=False)
    assert model.preprocess(dark[0]).max() < 32 < model.preprocess(bright[0]).max()

    path = shutil.copytree(tmp_path / "named", tmp_path / "damaged") / "config.json"
    description = json.loads(path.read_text())
    description["preprocessing"]["intensity"]["white"] = 0
    path.write_text(json.dumps(description))
    with pytest.raises(UserError, match="white must be above"):
        load_model(str(path.parent))


def test_a_model_with_no_scale_takes_one_from_all_the_photos_of_a_call(tmp_path):
    photos = [write_12_bits(tmp_path / "dark", dimmed=8)[0], write_12_bits(tmp_path / "photos")[0]]
    model = pdisco_jax.load(DATA / "format_3/model")
    for given_as in (list, iter):
        dark, bright = model.preprocess(given_as(photos))
        assert dark.max() < 32 < bright.max()


def test_a_model_of_the_first_format_reads_the_whole_range_as_it_did():
    values = np.random.default_rng(0).integers(4096, size=(56, 56), dtype=np.uint16)
    model = pdisco_jax.load(DATA / "format_1/model")
    image = Image.fromarray(values).resize((model.image_size,) * 2, Image.Resampling.NEAREST)
    np.testing.assert_array_equal(model.preprocess(image)[0, ..., 0], np.round(np.asarray(image) / 257))


def test_blank_frames_unmeasured_pixels_and_other_formats_leave_the_scale_alone():
    floats = BRIGHT / np.float32(255)
    gaps = np.where(np.arange(60)[:, None] < 9, np.float32(-9999), floats[..., 0])
    others = [tiff((np.zeros_like(gaps), {})), tiff((gaps, {"extratags": [(42113, "s", 0, "-9999")]}))]
    assert_close(shown_together([tiff((floats, {"photometric": "rgb"})), *others])[0], BRIGHT, 1)

    values = BRIGHT[..., 0] * np.uint16(16)
    pgm = Photo("frame.pgm", (b"P5 80 60 4095 " + values.astype(">u2").tobytes()).__bytes__)
    for shown in shown_together([tiff((values, {})), pgm]):
        assert_close(shown[..., 0], BRIGHT[..., 0], 1)


def test_premultiplied_white_stays_white():
    values = np.full((8, 8, 4), 128, np.uint8)
    values[0] = 255
    shown = tiff((values, {"photometric": "rgb", "extrasamples": ["assocalpha"]})).decode()
    assert np.asarray(shown).min() == 255

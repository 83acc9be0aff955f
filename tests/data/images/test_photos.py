"""Photos are read as a viewer shows them."""

import io
import struct

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms

from pdisco_jax.data.images.photos import Photo
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path
from tests.layouts import jpeg

UPRIGHT = Image.fromarray(
    np.kron(np.array([[20, 80, 130], [170, 210, 250]], np.uint8), np.ones((32, 32), "u1"))
)
STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def saved(image, kind, **options):
    pillow_heif.register_heif_opener()
    image.save(file := io.BytesIO(), kind, **options)
    return Photo("photo", file.getvalue)


def difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second.convert("RGB"))).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "HEIF"])
def test_every_orientation(kind):
    for orientation, turn in STORED_AS.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        photo = saved(UPRIGHT.convert("RGB").transpose(turn), kind, exif=exif.tobytes())
        assert photo.size() == UPRIGHT.size
        assert difference(photo.decode(), UPRIGHT) < 2


@pytest.mark.parametrize(
    ("mode", "kind"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("L", "JPEG"), ("P", "GIF"), ("LA", "PNG")]
)
def test_colour_modes(mode, kind):
    assert difference(saved(UPRIGHT.convert(mode), kind).decode(), UPRIGHT) < 2


@pytest.mark.parametrize(
    ("dtype", "white", "kind"), [("<u2", 65535, "PNG"), (">u2", 65535, "TIFF"), ("f4", 1, "TIFF")]
)
def test_deep_images_are_scaled(dtype, white, kind):
    deep = Image.fromarray((np.asarray(UPRIGHT) / 255 * white).astype(dtype))
    assert difference(saved(deep, kind).decode(), UPRIGHT) == 0


def test_a_mistyped_exif_tag_does_not_matter():
    entries = struct.pack("<HHHII", 2, 0x0112, 3, 1, 6) + struct.pack("<HHI4sI", 0x011A, 2, 3, b"72", 0)
    photo = saved(UPRIGHT.transpose(STORED_AS[6]), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + entries)
    assert difference(photo.decode(), UPRIGHT) < 2


def test_transparency_shows_white():
    assert saved(Image.new("RGBA", (4, 4), (0, 0, 200, 51)), "PNG").decode().getpixel((0, 0)) == (
        204,
        204,
        244,
    )
    assert saved(Image.new("P", (4, 4)), "PNG", transparency=0).decode().getpixel((0, 0)) == (255, 255, 255)


def test_a_colour_profile_is_followed():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    red = Image.new("RGB", (4, 4), (255, 0, 0))
    assert saved(red, "PNG", icc_profile=red_for_blue).decode().getpixel((0, 0)) == (0, 0, 255)
    assert saved(red, "PNG", icc_profile=b"damaged").decode().getpixel((0, 0)) == (255, 0, 0)


def test_a_large_jpeg_is_decoded_smaller_but_keeps_its_size():
    photo = saved(UPRIGHT.resize((3000, 2000)), "JPEG")
    assert (photo.decode(at_least=224).size, photo.size()) == ((750, 500), (3000, 2000))


def test_a_sliver_is_refused():
    with pytest.raises(UserError, match="photo is 5000 x 2"):
        saved(Image.new("RGB", (5000, 2)), "PNG").decode()


@pytest.mark.parametrize(
    ("name", "twin", "tolerance"),
    [
        ("exif_orientation/Landscape_3.jpg", "exif_orientation/Landscape_1.jpg", 5),
        ("exif_orientation/Landscape_6.jpg", "exif_orientation/Landscape_1.jpg", 5),
        ("pillow/hopper_orientation_6.jpg", "pillow/hopper.png", 10),
        ("pillow/hopper.webp", "pillow/hopper.png", 6),
        ("pillow/pil_sample_cmyk.jpg", "pillow/pil_sample_rgb.jpg", 30),
    ],
)
def test_real_files_look_like_their_plain_twins(real_data, name, twin, tolerance):
    folder = as_path(real_data / "image_formats")
    assert difference(Photo.at(folder / name).decode(), Image.open(folder / twin)) < tolerance


COLOUR = np.asarray(Image.open(io.BytesIO(jpeg())))
GREY = np.asarray(UPRIGHT, np.uint16)


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return Photo("photo", file.getvalue)


@pytest.mark.parametrize(
    "photo",
    [
        tiff(np.moveaxis(COLOUR * np.uint16(257), -1, 0), photometric="rgb", planarconfig="separate"),
        tiff(np.moveaxis(COLOUR, -1, 0), imagej=True, metadata={"axes": "CYX"}),
        tiff(np.moveaxis(COLOUR, -1, 0), ome=True, photometric="minisblack", metadata={"axes": "CYX"}),
        tiff((COLOUR / 255).astype(np.float32), photometric="rgb"),
        tiff(COLOUR.astype(np.float64), photometric="rgb", compression="zlib"),
        tiff(COLOUR * np.uint16(16), photometric="rgb", compression="lzw", bigtiff=True, tile=(16, 16)),
        Photo("photo", lambda: imagecodecs.png_encode(COLOUR * np.uint16(16))),
    ],
)
def test_scientific_colour(photo):
    np.testing.assert_array_equal(photo.decode(), COLOUR)
    assert photo.size() == (80, 60)


@pytest.mark.parametrize(("factor", "dtype"), [(1, "u2"), (4, "u2"), (16, "u2"), (64, "i2"), (16, "i4")])
def test_a_sensors_depth_is_found_beside_a_hot_pixel(factor, dtype):
    values = (GREY * factor).astype(dtype)
    values[5, 5] = np.iinfo(dtype).max
    assert difference(tiff(values).decode(), UPRIGHT) < 0.05
    assert difference(saved(Image.fromarray(GREY * factor), "PNG").decode(), UPRIGHT) == 0


@pytest.mark.parametrize(("axes", "count"), [("ZYX", 3), ("CYX", 4)])
def test_a_stack_is_refused(axes, count):
    with pytest.raises(UserError, match=f"a stack of {count} {axes[0]}"):
        tiff(np.stack([GREY] * count), imagej=True, metadata={"axes": axes}).decode()


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(
    "trailer", [b"", bytes(9000), b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(9000)], ids=len
)
def test_a_jpeg_may_lack_its_end_marker_and_nothing_more(progressive, trailer):
    whole = saved(Image.fromarray(COLOUR), "JPEG", progressive=progressive)
    assert Photo("photo", lambda: whole.read()[:-2] + trailer).decode() == whole.decode()
    with pytest.raises(UserError, match="Cannot read photo"):
        Photo("photo", lambda: whole.read()[:-150] + bytes(len(trailer))).decode()


@pytest.mark.filterwarnings("error")
def test_a_phones_200_megapixels_are_read_and_far_more_are_refused():
    def claiming(width, height):
        return Photo(
            "photo", lambda: jpeg().replace(struct.pack(">HH", 60, 80), struct.pack(">HH", height, width), 1)
        )

    assert claiming(16320, 12240).decode(at_least=224).size == (2040, 1530)
    with pytest.raises(UserError, match="over 500 megapixels"):
        claiming(60000, 60000).decode()

"""Photos are read as a viewer shows them."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from pdisco_jax.data.photos import Photo
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path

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

import io
import re
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageOps

from alexnet_cupy import AlexNetError
from alexnet_cupy.files.images import looks_like_image
from alexnet_cupy.files.preprocessing import Preprocessing
from tests.outside_data import unpack_outside
from tests.pipelines.photos import central_square, decode, encode, scene

# Four flat quarters, on JPEG's block boundaries.
QUARTERS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 40]]], np.uint8)
PICTURE = Image.fromarray(QUARTERS.repeat(16, axis=0).repeat(32, axis=1))


def difference(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {"progressive": True, "subsampling": 0}),
        ("CMYK", "JPEG", {}),
        ("RGB", "PNG", {}),
        ("RGBA", "PNG", {}),
        ("P", "PNG", {}),
        ("P", "GIF", {}),
        ("RGB", "WEBP", {"lossless": True}),
        ("RGB", "BMP", {}),
        ("RGB", "TIFF", {}),
    ],
)
def test_content_decides_the_format(mode, format, options, tmp_path):
    path = tmp_path / "photo.JPEG"
    path.write_bytes(encode(PICTURE.quantize(4) if mode == "P" else PICTURE.convert(mode), format, **options))
    for source in (path, str(path), path.read_bytes(), Image.open(io.BytesIO(path.read_bytes()))):
        assert difference(decode(source), PICTURE) < 1


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint8, 1), (np.uint16, 257)])
@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_grey_keeps_its_shades(dtype, scale, format):
    shades = np.arange(256).reshape(16, 16)
    data = encode(Image.fromarray((shades * scale).astype(dtype)), format)
    assert difference(decode(data), np.dstack([shades] * 3)) == 0


def test_transparent_parts_are_white():
    rgba = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [9, 9, 9, 255]]], np.uint8))
    for image in (rgba, rgba.convert("LA")):
        assert np.asarray(decode(encode(image, "PNG")))[0, :, 0].tolist() == [255, 127, 9]
    palette = PICTURE.quantize(4)
    shown = decode(encode(palette, "GIF", transparency=palette.getpixel((0, 0))))
    assert (shown.getpixel((0, 0)), shown.getpixel((63, 0))) == ((255, 255, 255), (30, 200, 30))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_a_photo_is_turned_upright_once(orientation, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encode(PICTURE, format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert upright.size == ((64, 32) if orientation < 5 else (32, 64))
    assert difference(decode(data), upright) == 0
    assert difference(decode(decode(data)), upright) == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("exif", [b"Exif\0\0junk", b"Exif\0\0II*\0\x08\0\0\0\xff\xff"])
def test_damaged_metadata_does_not_spoil_a_photo(exif):
    assert difference(decode(encode(PICTURE, exif=exif, subsampling=0)), PICTURE) < 1


@pytest.mark.parametrize("shape", [(1, 1), (3, 2000), (2000, 3), (33, 100), (16, 16)])
def test_the_central_square_of_any_shape(shape):
    side = min(shape)
    top, left = (shape[0] - side) // 2, (shape[1] - side) // 2
    pixels = np.zeros((*shape, 3), np.uint8)
    pixels[max(top - 2, 0) : top + side + 2, max(left - 2, 0) : left + side + 2] = 200
    assert difference(central_square(Image.fromarray(pixels), 16), np.full((16, 16, 3), 200)) == 0


def test_the_central_square_takes_the_whole_shorter_side():
    square = np.asarray(central_square(PICTURE, 16))
    assert (square[::15, ::15] == QUARTERS).all()
    assert difference(central_square(PICTURE, 32), PICTURE.crop((16, 0, 48, 32))) == 0


def png_claiming(width, height):
    data = bytearray(encode(PICTURE, "PNG"))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "it is empty"),
        (b"<html>Not found</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encode(PICTURE)[:-40], "truncated"),
        (png_claiming(9000, 9000), "more than 80,000,000 pixels"),
        (png_claiming(10**6, 10**6), "more than 80,000,000 pixels"),
        (None, "No such file"),
    ],
    ids=["empty", "html", "eps", "cut", "large", "absurd", "missing"],
)
def test_an_unreadable_file_is_named_with_its_reason(data, reason, tmp_path):
    if data is not None:
        (tmp_path / "a.jpg").write_bytes(data)
    with pytest.raises(AlexNetError, match=rf"a\.jpg: .*{reason}"):
        decode(tmp_path / "a.jpg")


def test_real_odd_images_match_their_references(tmp_path):
    odd = unpack_outside("odd-images.tar.gz", tmp_path) / "odd-images"
    references = sorted(odd.rglob("*.png"))
    assert len(references) == 11
    for reference in references:
        expected = Image.open(reference).convert("RGB")
        without_profile = reference.with_suffix(".jpg").read_bytes().replace(b"ICC_PROFILE", b"NOT_PROFILE")
        assert difference(decode(without_profile), expected) < 1, reference.name
    inks = Image.open(path := odd / "jpeg-decoder/ycck.jpg")
    printed = ImageCms.profileToProfile(
        inks, io.BytesIO(inks.info["icc_profile"]), ImageCms.createProfile("sRGB"), outputMode="RGB"
    )
    assert difference(decode(path), printed) == 0
    # The same scene with another digit on it, so it is closest to the upright one but not equal to it.
    upright = decode(odd / "exif/Landscape_1.jpg").reduce(8)
    for path in (odd / "exif/Landscape_0.jpg", odd / "exif/Landscape_6.jpg"):
        assert decode(path).tobytes() == ImageOps.exif_transpose(Image.open(path)).tobytes()
        shown = decode(path).reduce(8)
        for wrong in (ImageOps.flip(shown), ImageOps.mirror(shown), shown.rotate(180)):
            assert difference(shown, upright) < difference(wrong, upright)


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic_is_read_upright(orientation):
    import pillow_heif

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    pillow_heif.from_pillow(PICTURE).save(stream := io.BytesIO(), quality=-1, chroma=444, exif=exif.tobytes())
    assert looks_like_image(stream.getvalue()[:16])
    assert difference(decode(stream.getvalue()), PICTURE.rotate(-90 * (orientation == 6), expand=True)) < 2
    with pytest.raises(AlexNetError, match="Cannot read"):
        decode(stream.getvalue()[:-40])


def test_a_jpeg_of_200_megapixels_is_decoded_small_and_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = encode(PICTURE.convert("L").resize((16320, 12240), Image.Resampling.NEAREST), exif=exif)
    shown = decode(data)
    assert shown.size == (3060, 4080)
    assert (
        difference(
            shown.convert("L").resize((32, 64), Image.Resampling.BOX), PICTURE.convert("L").rotate(-90, expand=True)
        )
        < 1
    )
    with pytest.raises(AlexNetError, match="more than 250,000,000 pixels"):
        decode(data.replace(struct.pack(">HH", 12240, 16320), struct.pack(">HH", 16000, 16000), 1))


PHONE_DATA = b"\0\0\1\n\x0e\0\0\0Image_UTC_Data1600000000000\xff\x7f\xff\xc4\xf0SEFHk\0\0\0\1\0\0\0SEFT"


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}], ids=str)
@pytest.mark.parametrize(
    "tail",
    [b"", b"\xff", bytes(9999), PHONE_DATA, PHONE_DATA + encode(PICTURE)],
    ids=["", "ff", "zeros", "data", "photo"],
)
def test_a_jpeg_needs_its_pixels_but_not_its_end_marker(options, tail):
    data = encode(Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)), **options)
    assert decode(data[:-2] + tail).tobytes() == decode(data).tobytes()
    boundaries = [match.start() for match in re.finditer(rb"\xff[\xda\xd0-\xd7]", data)]
    for length in [*boundaries, *range(700, len(data) - 150, 97), *[len(data) - 6] * (len(tail) < 2)]:
        with pytest.raises(AlexNetError):
            decode(data[:length] + tail[: len(PHONE_DATA) if any(tail) else None])


SHADES = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize(
    "samples",
    [
        np.float32(SHADES / 255),
        np.float64(SHADES / 255),
        np.float32(np.dstack([SHADES / 255] * 3)),
        np.float32(np.where(SHADES, SHADES / 255, np.nan)),
        np.float32(SHADES),
        np.uint16(np.dstack([SHADES * 257] * 3)),
        np.float32(SHADES * 10 - 1000),
        np.int16(SHADES * 10 - 1000),
        np.int32(SHADES * 1000),
        np.uint32(SHADES << 24),
        np.uint16(SHADES),
        np.uint16(SHADES * 4),
        np.uint16(SHADES * 16),
    ],
    ids=lambda value: f"{value.dtype}{value.shape}{np.nanmax(value)}" if isinstance(value, np.ndarray) else None,
)
def test_deep_samples_keep_their_contrast(samples):
    tifffile.imwrite(stream := io.BytesIO(), samples, photometric="rgb" if samples.ndim == 3 else "minisblack")
    shown = decode(stream.getvalue())
    assert difference(shown, np.dstack([SHADES] * 3)) == 0


def test_deep_grey_may_count_from_white():
    tifffile.imwrite(stream := io.BytesIO(), np.uint16(65535 - SHADES * 257), photometric="miniswhite")
    assert difference(decode(stream.getvalue()), np.dstack([SHADES] * 3)) == 0


def tiff(samples, **options):
    tifffile.imwrite(stream := io.BytesIO(), samples, photometric="rgb", **options)
    return stream.getvalue()


DEEP_COLOUR = {
    "tiff": tiff,
    "lzw": lambda samples: tiff(samples, compression="lzw"),
    "planes": lambda samples: tiff(samples.transpose(2, 0, 1), planarconfig="separate"),
    "png": imagecodecs.png_encode,
    "png with alpha": lambda samples: imagecodecs.png_encode(np.dstack([samples, np.full((32, 64), 65535, np.uint16)])),
    "ppm": lambda samples: b"P6 64 32 65535\n" + samples.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("format", DEEP_COLOUR)
def test_all_16_bits_of_colour_are_read(format, bits):
    data = bytes(DEEP_COLOUR[format](np.asarray(PICTURE, np.uint16) << (bits - 8)))
    assert difference(decode(data), PICTURE) == difference(decode(Image.open(io.BytesIO(data))), PICTURE) == 0


def display_p3():
    """sRGB's profile with P3's primaries, which the two store as three XYZ tags."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {b"r": (0.5151, 0.2412, -0.0011), b"g": (0.2920, 0.6922, 0.0419), b"b": (0.1571, 0.0666, 0.7841)}
    for colour, xyz in primaries.items():
        [offset] = struct.unpack_from(">I", profile, profile.index(colour + b"XYZ") + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(65536 * value) for value in xyz))
    return bytes(profile)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_colour_profile_is_applied_once(format):
    """In Display P3, sRGB's pure red is (234, 51, 35)."""
    data = encode(Image.new("RGB", (16, 16), (234, 51, 35)), format, icc_profile=display_p3(), quality=100)
    for shown in (decode(data), decode(decode(data)), Image.fromarray(Preprocessing(8).read(data).pixels)):
        assert shown.getpixel((4, 4)) == pytest.approx((255, 0, 0), abs=8)


@pytest.mark.parametrize(
    "profile",
    [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), display_p3()[:99]],
    ids=["sRGB", "cut"],
)
def test_another_profile_changes_nothing(profile):
    assert difference(decode(encode(scene(0), "PNG", icc_profile=profile)), scene(0)) == 0


def test_the_callers_image_keeps_its_metadata():
    image = Image.open(io.BytesIO(encode(PICTURE, "PNG", dpi=(72, 72))))
    assert difference(decode(image), PICTURE) == 0
    assert "dpi" in image.info


@pytest.mark.parametrize(
    "segment", [b"\xff\xfe\0\4hi", b"\xff\xe1\x10\2" + bytes(range(256)) * 16], ids=["text", "data"]
)
def test_metadata_may_lie_between_a_jpegs_scans(segment):
    clean = encode(scene(0), progressive=True)
    before, marker, after = clean.rpartition(b"\xff\xda")
    assert decode(before + segment + marker + after).tobytes() == decode(clean).tobytes()
    with pytest.raises(AlexNetError, match="truncated"):
        decode(before + segment + b"\xff\xd9")


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_bytes_that_damage_leaves_over_are_not_spare(mode):
    data = encode(scene(0, 512).convert(mode), quality=95)
    noise = np.random.default_rng(0).integers(1, 255, len(data), np.uint8).tobytes()
    for damaged in (data[: 5000 + 4096] + data[5000:], data[:5000] + noise + data[-2:]):
        with pytest.raises(AlexNetError, match="damaged"):
            decode(damaged)


def test_a_sharp_edge_is_no_damage_in_a_jpeg_without_its_end_marker():
    data = encode(PICTURE)
    assert decode(data[:-2] + PHONE_DATA).tobytes() == decode(data).tobytes()


def samsungs(data):
    start = data.index(b"\xff\xda") + 11
    return data[:start] + bytes(3) + data[start + 3 :]


QUIRKS = {
    "none": bytes,
    "padding": lambda data: data[:-2] + bytes(300) + data[-2:],
    "spare bytes": lambda data: data[:-2] + b"spare bytes" + data[-2:],
    "many spare bytes": lambda data: data[:-2] + bytes(range(1, 255)) * 9 + data[-2:],
    "junk between segments": lambda data: data.replace(b"\xff\xdb", b"junk\xff\xdb", 1),
    "an unknown JFIF version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\7", 1),
    "Samsung's scan header": samsungs,
}


@pytest.mark.parametrize(
    ("quirk", "options"),
    [*((quirk, {}) for quirk in QUIRKS), ("none", {"progressive": True}), ("none", {"restart_marker_rows": 1})],
)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_with_a_hole_or_cut_and_closed_is_refused_but_a_quirk_is_harmless(mode, quirk, options):
    clean = encode(scene(0, 512).convert(mode), quality=95, **options)
    data = clean if quirk.startswith("Samsung") and mode != "RGB" else QUIRKS[quirk](clean)
    assert difference(decode(data), Image.open(io.BytesIO(clean)).convert("RGB")) == 0
    for damaged in (
        data[: len(data) // 2] + b"\xff\xd9",
        data[: data.rindex(b"\xff\xda")] + b"\xff\xd9",
        data[:5000] + bytes(8192) + data[5000 + 8192 :],
        data[:5000] + data[5000 + 4096 :],
    ):
        with pytest.raises(AlexNetError):
            decode(damaged)

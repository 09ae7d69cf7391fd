"""Folders of image files that are readable but awkward, and of files that are not readable."""

import io

import numpy as np
import pillow_heif
from PIL import Image, ImageCms

from tests.samples import make_images

pillow_heif.register_heif_opener()


def write_awkward(folder):
    """One image in each mode and format, under odd names, among files that are no samples."""
    pictures = (Image.fromarray(each) for each in make_images(30, seed=5, size=40)[0])
    (folder / "sub/__MACOSX").mkdir(parents=True)
    (folder / "video1").mkdir()

    def save(name, mode="RGB", size=(40, 31), **options):
        next(pictures).resize(size).convert(mode).save(folder / name, **options)

    for name in ("plain.png", "a.JPG", "b.Jpeg", "c.webp", "d.tiff", "e.bmp", "f.heic", "g.gif"):
        save(name)
    for name in ("é \"x\", 'y'.png", "=1+1.png", "sub/<b>.png", "video1/1.png", "video1/2.png"):
        save(name)
    for mode in ("L", "P", "RGBA", "LA", "1"):
        save(f"mode {mode}.png", mode)
    save("cmyk.jpg", "CMYK")
    save("no suffix", format="PNG")
    for size in ((1, 1), (3, 200), (700, 500)):
        save(f"{size}.png", size=size)
    exif = Image.Exif()
    exif[0x0112] = 6
    save("turned.jpg", exif=exif)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    save("profile.png", icc_profile=swapped)
    deep = np.asarray(next(pictures).convert("L")).astype(np.uint16) * 257
    for name in ("16 bits.png", "16 bits.tif"):
        Image.fromarray(deep).save(folder / name)
    plain = (folder / "plain.png").read_bytes()
    for name in ("plain copy.png", "._plain.png", "sub/__MACOSX/x.png", "plain.png.bak"):
        (folder / name).write_bytes(plain)
    for name in (".DS_Store", "Thumbs.db", "README.md"):
        (folder / name).write_text("no image")
    (folder / "sub/loop").symlink_to(folder / "sub")
    return folder


def write_bad(folder):
    """An empty and a truncated image, one past the limit on pixels, and text."""
    folder.mkdir()
    whole = io.BytesIO()
    Image.fromarray(make_images(1, size=64)[0][0]).save(whole, "JPEG")
    (folder / "cut.jpg").write_bytes(whole.getvalue()[:-400])
    (folder / "empty.png").touch()
    (folder / "huge.pgm").write_bytes(b"P5 20000 20000 255 ")
    (folder / "text.png").write_text("no image")
    return folder

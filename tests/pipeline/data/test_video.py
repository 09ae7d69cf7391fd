import sys

import numpy as np
import pytest

from pipeline import UserError
from pipeline.data.batches import in_batches
from pipeline.data.formats import video
from pipeline.runtime.prefetching import prefetch
from tests.pipeline.data.making import opened, origins, pixels, random_pixels, save, shades

av = pytest.importorskip("av", reason="the video extra is not installed")


def film(path, count=60, codec="libx264", rotation=0, **container_options):
    """Frame i has the shade 4i in its top half, over drifting texture."""
    path.parent.mkdir(parents=True, exist_ok=True)
    texture = random_pixels(16, 48, 3)
    with av.open(str(path), "w", options=container_options) as container:
        stream = container.add_stream(codec, 25, width=48, height=32, pix_fmt="yuv420p")
        stream.codec_context.gop_size, stream.codec_context.max_b_frames = 12, 2
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(count):
            image = np.vstack([np.full_like(texture, 4 * index), np.roll(texture, index, 1)])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    return path


def decoded(path):
    with av.open(str(path)) as container:
        return np.stack([np.asarray(frame.to_image()) for frame in container.decode(video=0)])


@pytest.mark.parametrize(
    ("name", "codec"),
    [("v.mp4", "libx264"), ("v.mkv", "libx264"), ("v.avi", "mpeg4"), ("v.mpg", "mpeg2video")],
)
def test_any_frame_in_any_order_equals_plain_decoding(tmp_path, monkeypatch, name, codec):
    monkeypatch.setattr(video, "HELD_BYTES", 20_000)  # a few frames, so that it must seek
    source = opened(path := film(tmp_path / name, codec=codec))
    expected = decoded(path)
    assert len(source) == 60
    assert np.allclose(shades(source), 4 * np.arange(60), atol=6)
    for batch in np.random.default_rng(0).permutation(60).reshape(20, 3):
        assert np.array_equal(np.stack(list(source.pictures(batch))), expected[batch])


def test_threads_share_one_pass_over_the_video(tmp_path, monkeypatch):
    source = opened(path := film(tmp_path / "v.mp4"))
    starts, restart = [], video.Decoder._restart
    monkeypatch.setattr(
        video.Decoder, "_restart", lambda self, at: (starts.append(at), restart(self, at))
    )
    batches = prefetch(lambda each: np.stack(list(source.pictures(each))), in_batches(0, 60, 7), 4)
    assert np.array_equal(np.concatenate(list(batches)), decoded(path))
    assert starts == [0]


def test_a_folder_of_videos(tmp_path):
    first, second = film(tmp_path / "a/x.mp4", 11), film(tmp_path / "b/y.mp4", 4)
    source = opened(f"{tmp_path}::every=5")
    assert origins(source) == ["a/x.mp4[0]", "a/x.mp4[5]", "a/x.mp4[10]", "b/y.mp4[0]"]
    assert (source.classes, source.labels.tolist()) == (("a", "b"), [0, 0, 0, 1])
    assert np.array_equal(
        pixels(source), np.concatenate([decoded(first)[::5], decoded(second)[:1]])
    )
    assert source.fingerprint != opened(f"{tmp_path}::every=4").fingerprint
    save(tmp_path, "poster.png")
    with pytest.raises(UserError, match="::media=videos"):
        opened(tmp_path)
    assert len(opened(f"{tmp_path}::media=videos")) == 15


@pytest.mark.skipif(
    not hasattr(av.video.stream.VideoStream, "set_display_rotation"),
    reason="this PyAV cannot write a rotation",
)
def test_a_phone_video_is_turned_upright(tmp_path):
    path = film(tmp_path / "v.mp4", 2, rotation=90)  # degrees anticlockwise
    assert np.array_equal(pixels(opened(path)), np.rot90(decoded(path), axes=(1, 2)))


@pytest.mark.parametrize(
    ("name", "options"),
    [("v.mp4", {}), ("v.mp4", {"movflags": "faststart"}), ("v.mkv", {}), ("v.avi", {})],
)
def test_a_truncated_video_is_named_or_skipped(tmp_path, name, options):
    data = film(tmp_path / "a" / name, codec="mpeg4", **options).read_bytes()
    (tmp_path / "a" / name).write_bytes(data[: len(data) * 2 // 3])
    film(tmp_path / "b/whole.mp4", 2)
    with pytest.raises(UserError, match=f"a/{name} is .*skip_unreadable=True"):
        opened(tmp_path)
    source = opened(tmp_path, skip_unreadable=True)
    assert (source.labels.tolist(), source.skipped[0][0]) == ([1, 1], f"a/{name}")


def test_without_the_extra(tmp_path, monkeypatch):
    (tmp_path / "v.mp4").touch()
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UserError, match="av>="):
        opened(tmp_path / "v.mp4")


def test_a_part_keeps_each_video_whole(tmp_path):
    for name in "abcd":
        film(tmp_path / f"{name}.avi", 4, "mpeg4")
    whole = opened(f"{tmp_path}::part=0-50%")
    assert whole.groups.tolist() == [0] * 4 + [1] * 4
    assert "keeps each video" in whole.notes[0]
    assert len(set(opened(f"{tmp_path}::part=0-50%::cut-groups=yes").groups.tolist())) > 2
    with pytest.raises(UserError, match=r"only 1 group.*::rows=0-80%"):
        opened(f"{tmp_path}/a.avi::part=0-80%")
    assert len(opened(f"{tmp_path}/a.avi::rows=0-80%")) == 3

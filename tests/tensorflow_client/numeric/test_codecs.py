"""Image and sound files decode to TensorFlow's values, and what the server encodes TensorFlow reads."""

import io
import itertools
import struct
import zlib

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1
Image = pytest.importorskip("PIL.Image")

from support.numeric import fractions, noise  # noqa: E402

image = tf.image
PIXELS = (fractions(21, 35, 4) * 90 + np.linspace(0, 165, 35)[:, None]).astype("uint8")
DEEP = (fractions(5, 6, 4) * 65535).astype("uint16")


def saved(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def picture(mode="RGB", pixels=PIXELS):
    return Image.fromarray(pixels).convert("RGBA" if "A" in mode else "RGB").convert(mode)


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_jpeg_pixels_are_tensorflows(both, subsampling):
    files = [
        saved(picture(pixels=PIXELS[:height, :width]), "JPEG", subsampling=subsampling, progressive=height == 16)
        for height, width in [(21, 35), (16, 32), (1, 5), (9, 4)]
    ]
    both.same(
        [image.decode_jpeg(file, channels) for file in files for channels in (0, 1, 3)],
        [image.decode_jpeg(file, ratio=ratio) for file in files for ratio in (2, 4, 8)],
        image.decode_jpeg(files[0], fancy_upscaling=False),
        image.decode_jpeg(files[0], dct_method="INTEGER_ACCURATE"),
        [image.decode_and_crop_jpeg(files[0], window) for window in ([3, 5, 9, 20], [0, 17, 21, 18])],
        [image.decode_and_crop_jpeg(files[0], [1, left, 9, width]) for left in (0, 6, 16) for width in (7, 8, 16)],
        image.decode_and_crop_jpeg(files[0], [1, 8, 5, 6], ratio=2),
        image.extract_jpeg_shape(files[0]),
        [image.decode_image(files[0], dtype=dtype) for dtype in (tf.uint16, tf.float32)],
        image.decode_gif(files[0]),
    )


def test_jpegs_in_other_color_spaces(both):
    files = [saved(picture("L"), "JPEG"), saved(picture("CMYK"), "JPEG"), saved(picture(), "JPEG", keep_rgb=True)]
    both.same([(image.decode_jpeg(file), image.decode_jpeg(file, 3), image.extract_jpeg_shape(file)) for file in files])


def test_encoded_jpegs_are_tensorflows_bytes(both):
    color = PIXELS[..., :3]
    both.same(
        image.encode_jpeg(color),
        image.encode_jpeg(PIXELS[..., :1], quality=0),
        image.encode_jpeg(color, "rgb", 40, optimize_size=True, chroma_downsampling=False, x_density=72),
        image.decode_jpeg(image.encode_jpeg(color, progressive=True, density_unit="cm", xmp_metadata="<x/>")),
        image.adjust_jpeg_quality(color, 30),
    )
    both.refused(image.encode_jpeg(PIXELS), image.encode_jpeg(color, "grayscale"))


def test_png_pixels_are_tensorflows(both):
    files = [saved(picture(mode), "PNG") for mode in ("L", "LA", "P", "RGB", "RGBA")]
    files += [saved(picture(mode), "PNG", transparency=picture(mode).getpixel((3, 2))) for mode in ("L", "P", "RGB")]
    files += both.local.run([image.encode_png(DEEP[..., :channels]) for channels in (1, 2, 3, 4)])
    both.same(
        [image.decode_png(*how) for how in itertools.product(files, (0, 1, 3, 4), (tf.uint8, tf.uint16))],
        [image.decode_image(file, dtype=tf.float32) for file in files],
        image.decode_jpeg(files[3]),
        [image.decode_png(saved(picture("1"), "PNG"), channels) for channels in (0, 3)],
    )


def test_tensorflow_reads_the_servers_pngs(both):
    arrays = [pixels[..., :channels] for pixels in (PIXELS, DEEP) for channels in (1, 2, 3, 4)]
    files = both.remote.run([image.encode_png(array, compression=array.shape[2]) for array in arrays])
    arrays += [PIXELS, ~PIXELS]
    files += list(both.remote.run(image.encode_png(np.stack(arrays[-2:]))))
    decoded = both.local.run([image.decode_png(file, dtype=a.dtype) for file, a in zip(files, arrays, strict=True)])
    for ours, theirs in zip(arrays, decoded, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_gif_bmp_and_webp(both):
    frames = [picture("P", np.roll(PIXELS, shift, 1)) for shift in (0, 5, 9)]
    still, clear = saved(frames[0], "GIF"), saved(frames[0], "GIF", transparency=frames[0].getpixel((0, 0)))
    moving = saved(frames[0], "GIF", save_all=True, append_images=frames[1:])
    bitmaps = [saved(picture(mode), "BMP") for mode in ("L", "RGB", "RGBA")]
    both.same(
        [(image.decode_gif(file), image.decode_image(file)) for file in (still, clear, moving)],
        image.decode_image(moving, dtype=tf.float32, expand_animations=False),
        image.decode_png(still),
        [image.decode_bmp(file, channels) for file in bitmaps for channels in (0, 3, 4)],
        image.decode_image(bitmaps[1]),
        [
            (image.decode_image(file), image.decode_image(file, expand_animations=False), tf.io.decode_webp(file))
            for file in (saved(picture(mode), "WEBP", lossless=True) for mode in ("RGB", "RGBA"))
        ],
    )
    both.refused(image.decode_png(moving), image.decode_jpeg(bitmaps[1]), image.decode_bmp(still))


def test_damaged_files_are_refused(both):
    jpeg, png = saved(picture(), "JPEG"), saved(picture(), "PNG")
    both.refused(
        *(image.decode_image(file) for file in (b"", jpeg[:20], jpeg[:-90], png[:200], b"GIF89a", b"BM" + bytes(60))),
        image.decode_image(saved(picture(), "TIFF")),  # Pillow could, but must not be asked
        image.decode_jpeg(jpeg, 4),
        image.decode_and_crop_jpeg(jpeg, [20, 0, 2, 2]),
        image.extract_jpeg_shape(png),
    )
    recovered = both.remote.run(image.decode_jpeg(jpeg[:-20], try_recover_truncated=True))
    np.testing.assert_array_equal(recovered[:15], both.local.run(image.decode_jpeg(jpeg))[:15])


def claiming(side):
    """A few bytes of PNG whose header promises a square of that side."""
    file, header = saved(picture(), "PNG"), b"IHDR" + struct.pack(">IIBBxxx", side, side, 8, 2)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def test_a_header_that_claims_a_huge_image_is_refused_before_decoding(start_server, fresh_graph):
    with tf.Session(f"grpc://{start_server('--max-memory', '64MiB').target}") as session:
        with pytest.raises(tf.errors.InvalidArgumentError, match="claims 10000000000 pixels"):
            session.run(image.decode_png(claiming(100_000)))
        with pytest.raises(tf.errors.ResourceExhaustedError):
            session.run(image.decode_png(claiming(20_000)))
        assert session.run(image.decode_png(saved(picture(), "PNG"))).shape == (21, 35, 3)


def test_without_pillow_the_error_names_the_extra(start_server, fresh_graph, tmp_path, monkeypatch):
    (tmp_path / "PIL.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with (
        tf.Session(f"grpc://{start_server().target}") as session,
        pytest.raises(tf.errors.FailedPreconditionError, match=r"pip install 'tensorsession\[images\]'"),
    ):
        session.run(image.encode_png(PIXELS))


def test_image_summaries(both):
    spoiled = fractions(2, 4, 5, 3)
    spoiled[0, 1, 2, 0] = np.nan
    batches = [PIXELS[None], noise(4, 200, 5, 1), spoiled, np.zeros((1, 2, 2, 4), "float32")]
    merged = tf.summary.merge([tf.summary.image("seen", batch, most) for batch in batches for most in (1, 3)])
    ours, theirs = (tf.Summary.FromString(session.run(merged)) for session in (both.remote, both.local))
    for value in [*ours.value, *theirs.value]:  # two encoders need not compress alike
        value.image.encoded_image_string = Image.open(io.BytesIO(value.image.encoded_image_string)).tobytes()
    assert ours == theirs
    assert len(ours.value) == 11


def test_sounds(both):
    sound, audio = noise(900, 2) / 2, tf.compat.v2.audio
    file = audio.encode_wav(sound, 16000)
    spectrogram = tf.raw_ops.AudioSpectrogram(input=sound, window_size=200, stride=90, magnitude_squared=True)
    both.same(
        file,
        [audio.decode_wav(file, *wanted) for wanted in [(-1, -1), (1, 50), (3, 1000)]],
        tf.summary.audio("stereo", np.stack([sound, -sound]), 8000.4),
        tf.summary.audio("mono", sound.T, 44100, max_outputs=1),
        spectrogram,
        tf.raw_ops.AudioSpectrogram(input=sound, window_size=1024, stride=1),
        tf.raw_ops.Mfcc(spectrogram=spectrogram, sample_rate=16000),
    )
    both.refused(audio.decode_wav(b"RIFF"), audio.decode_wav(tf.strings.regex_replace(file, "WAVE", "WOVE")))


def test_the_server_works_with_its_own_files(start_server, fresh_graph, tmp_path):
    raw, sound = tf.raw_ops, noise(1, 50)
    (tmp_path / "words.csv").write_text("the,9\nof,4.5\ncat,1\n")
    writer = raw.SummaryWriter(shared_name="writer")
    written = {"writer": writer, "step": 7, "tag": "seen"}
    draws = [
        tf.nn.fixed_unigram_candidate_sampler([[0]], 1, 20, False, 3, seed=1, **source)
        for source in ({"vocab_file": "words.csv"}, {"unigrams": [9, 4.5, 1]})
    ]
    with tf.Session(f"grpc://{start_server('--files-dir', str(tmp_path)).target}") as session:
        session.run(
            raw.CreateSummaryFileWriter(writer=writer, logdir="logs", max_queue=1, flush_millis=1, filename_suffix="")
        )
        session.run(raw.WriteImageSummary(tensor=PIXELS[None], bad_color=np.zeros(4, "uint8"), **written))
        session.run(raw.WriteAudioSummary(tensor=sound, sample_rate=8000.0, **written))
        expected = session.run(
            [tf.summary.image("seen", PIXELS[None]), raw.AudioSummaryV2(tag="seen", tensor=sound, sample_rate=8000)]
        )
        np.testing.assert_equal(*session.run(draws))
    _, *events = tf.train.summary_iterator(str(next((tmp_path / "logs").iterdir())))
    assert [(event.step, event.summary) for event in events] == [(7, tf.Summary.FromString(each)) for each in expected]

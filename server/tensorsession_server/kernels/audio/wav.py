"""WAV files of 16-bit samples."""

from __future__ import annotations

import io
import struct
import wave

import numpy as np

from tensorsession._protocol.dtypes import STRING
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import FLOAT32, INT32, require_rank, scalar_int, zeros
from tensorsession_server.kernels.image.pixels import rounded
from tensorsession_server.kernels.registry import AnyArray, Array, Index, kernel
from tensorsession_server.kernels.strings.texts import scalar_text
from tensorsession_server.kernels.work import reserve_bytes

_FULL_SCALE = 2**15


def wav_file(sound: Array, rate: int) -> bytes:
    """From samples in [-1, 1], of shape (frames, channels)."""
    if not (0 < sound.shape[1] < 2**15 and 0 < rate * sound.shape[1] < 2**31 and sound.size < 2**31 - 64):
        raise InvalidArgument(f"a WAV file cannot hold a sound of shape {sound.shape} at a rate of {rate}")
    reserve_bytes(4 * sound.nbytes)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((sound.shape[1], 2, rate, len(sound), "NONE", ""))
        writer.writeframes(
            rounded((sound * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1)).astype(np.int16).tobytes()
        )
    return file.getvalue()


@kernel("EncodeWav", dtypes={FLOAT32})
def encode_wav(audio: Array, sample_rate: Index) -> AnyArray:
    require_rank(audio, 2, "audio")
    return np.array(wav_file(audio, scalar_int(sample_rate, "sample_rate")), STRING)


@kernel("DecodeWav", output_names=("audio", "sample_rate"))
def decode_wav(contents: AnyArray, *, desired_channels: int = -1, desired_samples: int = -1) -> tuple[Array, Array]:
    """It pads with silence, and repeats the last channel."""
    text = scalar_text(contents, "contents")
    reserve_bytes(6 * len(text))
    try:
        with wave.open(io.BytesIO(text)) as reader:
            channels, width, rate, frames, *_ = reader.getparams()
            raw = reader.readframes(frames)
    except (wave.Error, EOFError, RuntimeError, struct.error) as error:
        raise InvalidArgument(f"contents is not a WAV file of plain samples: {error}") from None
    if width != 2 or len(raw) != 2 * channels * frames or rate >= 2**31:
        raise InvalidArgument(f"the WAV file must be whole and have 16-bit samples; it has {8 * width}-bit ones")
    wanted = (
        frames if desired_samples == -1 else desired_samples,
        channels if desired_channels == -1 else desired_channels,
    )
    audio = zeros(wanted, FLOAT32)
    samples = np.frombuffer(raw, np.int16).reshape(frames, channels)[: wanted[0], : wanted[1]] / np.float32(_FULL_SCALE)
    audio[: len(samples), :channels], audio[: len(samples), channels:] = samples, samples[:, -1:]
    return audio, np.array(rate, INT32)

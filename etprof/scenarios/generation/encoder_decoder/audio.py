"""Reads a WAV file, and turns it into a speech model's input with the model's feature extractor."""

import wave
from typing import Any

import numpy as np

from etprof.errors import EtprofError, stage
from etprof.formats import files

_FORMAT_ADVICE = "a WAV file of 16-bit samples, or the processor's output for the audio"
_FULL_SCALE = 2**15


def read_features(path: files.FilePath, extractor: Any) -> Any:
    """What the extractor returns for the file, at the sampling rate that it expects."""
    reading = f"Reading the audio {path}"
    with stage(reading, _FORMAT_ADVICE):
        samples = _read_samples(path, extractor.sampling_rate)
    # Whisper's extractor would drop the rest of a longer clip without saying so.
    most = getattr(extractor, "n_samples", len(samples))
    if len(samples) > most:
        seconds, most_seconds = (count / extractor.sampling_rate for count in (len(samples), most))
        cause = f"it lasts {seconds:.1f} s, and the model hears {most_seconds:g} s at a time"
        raise EtprofError(reading, cause, "a shorter clip")
    with stage(reading, "the model's own processor as tokenizer="):
        return extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt")


def _read_samples(path: files.FilePath, rate: int) -> np.ndarray:
    """One channel of floats from -1 to 1, with `rate` samples a second."""
    with wave.open(str(files.expanded(path)), "rb") as file:
        if file.getsampwidth() != 2:
            raise ValueError(f"it has {8 * file.getsampwidth()}-bit samples")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        samples = frames.reshape(-1, file.getnchannels()).mean(axis=1) / _FULL_SCALE
        own_rate = file.getframerate()
    if not len(samples):
        raise ValueError("it has no samples")
    if own_rate != rate:
        # Cutting the spectrum removes the frequencies that the new rate cannot hold.
        count = round(len(samples) * rate / own_rate)
        samples = np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)
    return samples.astype(np.float32)

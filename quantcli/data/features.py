"""What a model takes of sound: the waveform, or what its own feature extractor makes of that."""

import re
from typing import Any

import numpy as np

from quantcli.data.companions import PREPROCESSOR
from quantcli.data.library import SavedProcessor, refusing, saved_processor, transformers
from quantcli.data.piece import Reading
from quantcli.data.sound import MAX_VALUES
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import InputSpec
from quantcli.system.errors import DataError

_LONGEST_SECONDS = 30
_USUAL_RATE, _MOST_HERTZ = 16_000, 384_000
_FEATURE_NAMES = re.compile("feat|mel|fbank|mfcc|spec", re.IGNORECASE)
# Filter banks have up to so many bands, and as samples they would be under a hundredth of a second.
_MOST_BANDS = 128
_REMEDY = "Name one of its classes as `feature_extractor_type` there, or give the features as .npz."


class Waveform:
    """Every frame is padded to the length `frame`, if there is one."""

    def __init__(self, rate: int, frame: int | None) -> None:
        self.rate, self.frame = rate, frame
        # How many samples of a recording go into one run.
        self.length = frame or _LONGEST_SECONDS * rate

    def of(self, wave: Array) -> tuple[Array, Array]:
        """The input's values, and a mask of those that are no padding."""
        padded = np.pad(wave, (0, (self.frame or len(wave)) - len(wave)))
        return padded, (np.arange(len(padded)) < len(wave)).astype(int)


class Extracted(Waveform):
    def __init__(
        self, saved: SavedProcessor, spec: InputSpec, has_mask: bool, reading: Reading
    ) -> None:
        given, self._path = reading.settings.audio, saved.path
        changes = {"sampling_rate": given.sample_rate} if given.sample_rate else {}
        library = transformers("audio", f"Preparing sound as {saved.path} says")
        with refusing(f"transformers cannot run the feature extractor in {saved.path}", _REMEDY):
            self._extractor = extractor = saved.load(library.AutoFeatureExtractor, changes)
            rate, is_waveform = int(extractor.sampling_rate), extractor.feature_size == 1
            # Some extractors, such as Whisper's, make the features of one fixed length of sound.
            chunk = getattr(extractor, "n_samples", None)
            frame = given.frame or (_fixed_length(spec) if is_waveform else chunk)
            if not 0 < rate <= _MOST_HERTZ or not 0 < (frame or 1) <= MAX_VALUES:
                raise ValueError("its rate or its length is out of range")
        super().__init__(rate, frame)
        self.is_waveform = is_waveform
        self._options: dict[str, Any] = {"return_attention_mask": True} if has_mask else {}
        self._pads = frame is not None and (is_waveform or chunk is not None)
        if self._pads:
            self._options |= {"padding": "max_length", "max_length": frame}

    def of(self, wave: Array) -> tuple[Array, Array]:
        padded, mask = super().of(wave)
        with refusing(f"The feature extractor in {self._path} fails", _REMEDY):
            made = self._extractor(
                wave if self._pads else padded,
                sampling_rate=self.rate,
                return_tensors="np",
                **self._options,
            )
            values = np.asarray(made[self._extractor.model_input_names[0]][0])
        if "attention_mask" in made:
            return values, made["attention_mask"][0]
        # Features have their frames on whichever axis is not that of their bands.
        frames = values.size // self._extractor.feature_size
        return values, mask[np.arange(frames) * len(mask) // frames]


def features_for(spec: InputSpec, has_mask: bool, reading: Reading) -> Waveform:
    given = reading.settings.audio
    saved = saved_processor(reading.companions, "feature_extractor", "audio_processor")
    if saved is None:
        _check_takes_waveform(spec, given.frame)
        features = Waveform(given.sample_rate or _USUAL_RATE, given.frame or _fixed_length(spec))
        reading.remarks.append(f"Sound is fed as a mono waveform at {features.rate:,} Hz.")
        return features
    features = Extracted(saved, spec, has_mask, reading)
    if features.is_waveform:
        _check_takes_waveform(spec, given.frame)
    reading.remarks.append(
        f"Sound is prepared at {features.rate:,} Hz by transformers, as {saved.path} says."
    )
    return features


def _fixed_length(spec: InputSpec) -> int | None:
    last = spec.shape[-1] if spec.shape else None
    return last if isinstance(last, int) and last > 1 else None


def _check_takes_waveform(spec: InputSpec, frame: int | None) -> None:
    """Raw samples in place of features would run, and give a model that is fitted to nonsense.

    A `frame` from the user says that it is a waveform, unless the shape rules that out.
    """
    shape, length = spec.shape or (), _fixed_length(spec)
    has_bands = any(isinstance(dim, int) and dim > 1 for dim in shape[:-1])
    inner = [str(dim) for dim in shape[1:-1] if not isinstance(dim, int)]
    has_frames = length is not None and any("chan" not in dim.lower() for dim in inner)
    is_short = length is not None and length <= _MOST_BANDS
    is_named = bool(_FEATURE_NAMES.search(spec.name))
    if has_bands or (frame is None and (has_frames or is_short or is_named)):
        dims = ", ".join("?" if dim is None else str(dim) for dim in shape)
        otherwise = "" if has_bands else " If it does take a waveform, set `data.audio.frame`."
        raise DataError(
            f"Input {spec.name!r} of [{dims}] takes features, and not one waveform. Put the "
            f"model's {PREPROCESSOR} beside it, or give the features as .npz.{otherwise}"
        )

"""The fields that an architecture's small config needs besides those that shrink by their names."""

from __future__ import annotations

from typing import Any

ADJUSTMENTS: dict[str, dict[str, Any]] = {
    "audio-spectrogram-transformer": dict(max_length=64, num_mel_bins=32),
}

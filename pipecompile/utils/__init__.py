"""Helpers that know nothing of models: sizes and times as text, files, logs."""

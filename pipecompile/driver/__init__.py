"""The parts behind a Pipeline, in the user's process: they compile each call and command the ranks."""

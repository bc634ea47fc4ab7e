"""The data that the compiler's steps hand to each other. No step lives here."""

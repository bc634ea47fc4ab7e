"""`python -m pipecompile` is the `pipecompile` command."""

from pipecompile.cli import main

raise SystemExit(main())

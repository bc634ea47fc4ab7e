"""The command line of a benchmark that has several parts."""

import argparse


def parser_for(description, names):
    """Its `parts` are the names that were chosen, or else all."""

    def part(name):
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(names)}")
        return name

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", type=part, default=list(names), metavar="PART", help=", ".join(names))
    return parser


def run_parts(description, functions, note=""):
    """Each function prints its figures and returns whether they meet its target."""
    parts = {function.__name__: function for function in functions}
    missed = []
    for name in parser_for(description, parts).parse_args().parts:
        print(f"\n== {name} {note}".rstrip(), flush=True)
        missed += [] if parts[name]() else [name]
    raise SystemExit(f"Missed: {', '.join(missed)}" if missed else 0)

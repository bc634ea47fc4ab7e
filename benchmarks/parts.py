"""The command line of a benchmark that has several parts."""

import argparse


def run_parts(description, functions, note=""):
    """Each function prints its figures and returns whether they meet its target."""
    parts = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - parts.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(parts)}")
    missed = []
    for name in names:
        print(f"\n== {name} {note}".rstrip(), flush=True)
        missed += [] if parts[name]() else [name]
    raise SystemExit(f"Missed: {', '.join(missed)}" if missed else 0)

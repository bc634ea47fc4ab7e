"""Trace a loop over chunks of the rows so that `roll_loops` can prove it equal to one pass over all of them.

    for start in range(0, len(tokens), 256):       is traced as three rounds, on
        loss += f(tokens[start : start + 256])     tokens[:c], tokens[c : 2*c] and tokens[2*c :]

`c` is a symbol, so whatever is proved of that graph holds for chunks of any size. It also holds for any number of them
if each round leaves Python as it found it. Otherwise the loop gets its real number of rounds, which becomes a guard.

interception.py takes over `range`, `split`, iteration over rows, and slices by a loop's variable
chunker.py      cuts a tensor into the chunks
rounds.py       the iterators, which check that each round leaves Python as it found it
syntax.py       what the loop's source must look like for that check to be complete
"""

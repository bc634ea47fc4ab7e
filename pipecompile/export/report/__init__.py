"""What a plan does and what it costs.

`summary` has the facts, from `figures` and `analysis`. `wording` and `tables` put them in words, and `terminal` and
`page` lay those out.
"""

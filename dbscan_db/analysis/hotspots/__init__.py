"""Hot spots: the clusters of each period, tracked over time and tested for significance.

`options` declares the options, `periods` assigns rows to periods, `matching` follows clusters through them,
`monte_carlo` compares observed with expected rows, and `track` assembles the result.
"""

"""The steps from a user's arguments to a standardised sample.

| Module | Takes | Makes |
|---|---|---|
| `columns` | X | coded columns |
| `rows` | y, the weights, the offset and the groups | checked rows, in the user's order |
| `weights` | the weights and y | what each row stands for |
| `sample` | those rows | cells and observations, in one form however they were written down |
| `screening` | that sample | the sample with its bad rows weighed down |
| `standardising` | the sample's columns | the design on which the penalties act |
| `ordering` | the observations | an order for random draws that depends on their values alone |
"""

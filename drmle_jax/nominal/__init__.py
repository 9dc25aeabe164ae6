"""The nominal law, which is the centre of the ambiguity set, and how rows of data are pooled into its cells."""

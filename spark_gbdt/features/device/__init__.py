"""The features of a table whose columns are on a GPU, because they were uploaded or because cuDF decoded them."""

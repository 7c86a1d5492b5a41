"""minidb and LMDB databases, and the data sets in them."""

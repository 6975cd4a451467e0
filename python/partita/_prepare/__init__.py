"""`prepare`: from files of conversations to packed rows of tokens."""

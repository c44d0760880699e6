"""What the tests share: the oracle, cases and their inputs, and compiling without a GPU."""

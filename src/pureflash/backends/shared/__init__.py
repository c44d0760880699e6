"""What the `hopper` and `triton` backends share: pieces of kernels, and the way kernels are launched."""

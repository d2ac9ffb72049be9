"""The back ends that compile and launch kernels."""

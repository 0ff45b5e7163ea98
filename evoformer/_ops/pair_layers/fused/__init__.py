"""The layers on fused tensor-core kernels, for the GPUs, dtypes and widths that have them."""

"""The kernels that need Hopper's TMA and wgmma."""

"""The kernels that run on every GPU from sm_80 on."""

"""The private names of torch and of Triton. No other module uses one."""

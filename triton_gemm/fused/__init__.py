"""`tg.fuse`: a pointwise function in plain torch, as the epilogue of one kernel."""

"""Savings that make interpreted kernels about twice as fast, and change no result."""

import dataclasses
import gc


def speed_up():
    # Not at the top: Triton reads TRITON_INTERPRET when it is imported.
    import triton.language as tl
    from triton.runtime import interpreter

    # Each operation makes small objects, and the collector would walk all of torch's for them.
    gc.freeze()
    gc.set_threshold(50_000)

    # Each on integers is done again in 64 bits, for an assertion that only `debug` would make.
    builder = interpreter.interpreter_builder
    if not builder.options.debug:
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Each builds the whole table of NumPy's dtypes again.
    if look_up := getattr(interpreter, "_get_np_dtype", None):
        dtypes = {}

        def remembering(dtype):
            if (name := dtype.scalar.name) not in dtypes:
                dtypes[name] = look_up(dtype)
            return dtypes[name]

        interpreter._get_np_dtype = remembering

    # And each checks and names the same few block types.
    init_block, blocks = tl.block_type.__init__, {}

    def init_like_the_first(block, element_ty, shape):
        key = element_ty.name, *[getattr(side, "value", side) for side in shape]
        if key not in blocks:
            init_block(block, element_ty, shape)
            blocks[key] = vars(block).copy()
        vars(block).update(blocks[key], element_ty=element_ty)

    tl.block_type.__init__ = init_like_the_first

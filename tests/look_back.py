# ruff: noqa: F821
# Kernels for test_triton.py, which appends this text to nzpass/kernels/triton/device.py.


@triton.jit
def once(states, out, end):
    found, remaining = look_back_once(states, end.to(tl.int64), 32)
    tl.store(out, found)
    tl.store(out + 1, remaining)


@triton.jit
def whole(states, out, tile, count):
    tl.store(out, look_back(states, tile, count, 32))

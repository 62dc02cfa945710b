"""A CUDA device on the host: see `gpu`."""


class Fault(Exception):
    """A kernel or a wrapper did something that is wrong on a GPU, or that is not emulated."""


class DeviceAssert(Fault):
    """A kernel reached an assert that failed. As on a GPU, no replay recovers from it."""

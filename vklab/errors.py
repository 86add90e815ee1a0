"""The errors that are vklab's own. Bad arguments raise ValueError or TypeError."""


class Unsupported(RuntimeError):
    """This device or installation cannot do what was asked. The message says why, and what to do."""


class DeviceError(RuntimeError):
    """The driver failed while it was working, for example by losing the device."""

"""The errors that are vklab's own. Bad arguments raise ValueError or TypeError."""


class Unsupported(RuntimeError):
    """This device or installation cannot do what was asked. The message says why, and what to do."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, which would bury the message."""
        return [f"{type(self).__name__}: {self}"]


class DeviceError(RuntimeError):
    """The driver failed while it was working, for example by losing the device."""

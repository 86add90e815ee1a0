"""The lessons' figures and verdicts. They use only vklab's public API, and are yours to read and change.

    switch     the switch between this device and the recordings
    verdicts   which of two times is the smaller, in words
    drawing    small pieces of charts

The other modules serve one lesson each. The experiments themselves are in the notebooks.
"""

from lessons.switch import Lesson

__all__ = ["Lesson"]

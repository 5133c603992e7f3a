"""The ways in which an emulated launch ends early."""


class Fault(Exception):
    """What a GPU would trap on, or get wrong. The emulator puts the line before the `advice`."""

    def __init__(self, what: str, advice: str = "") -> None:
        super().__init__(what)
        self.advice = advice


class Unsupported(Exception):
    """A limit of the emulator, and no verdict on the kernel."""


class TooLong(Unsupported):
    """The launch has used up the instructions that it was allowed."""

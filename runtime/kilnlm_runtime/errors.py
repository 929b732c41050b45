"""Every expected failure. A message names the cause, then the remedy."""


class KilnError(Exception):
    """Base class of the failures that a user can act on."""


class UsageError(KilnError, ValueError):
    """An option or argument is invalid."""


class ModelFileError(KilnError):
    """A GGUF file or checkpoint is missing, damaged or of another kind."""


class UnsupportedModelError(KilnError):
    """A well-formed model uses something that kilnlm does not implement."""


class ExportError(KilnError):
    """Tracing, compiling or writing failed."""


class ScheduleError(KilnError):
    """A schedule file is invalid."""


class BundleError(KilnError):
    """A bundle is missing, damaged, or made for another release."""


class DeviceError(KilnError):
    """This machine, its GPU or an attached phone cannot run the module."""


class DeviceMemoryError(DeviceError):
    """The device has too little free memory."""


class PromptError(KilnError, ValueError):
    """A prompt or a conversation cannot be run."""


class ContextFullError(PromptError):
    """The tokens do not fit in the context."""


class NumericalError(KilnError):
    """The model gave results that are not finite, or not right."""

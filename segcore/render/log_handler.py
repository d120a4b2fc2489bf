"""The default handler of the ``segcore`` logger, which writes to stderr without breaking a live progress bar."""

import logging

BOLD = {"style": "bold"}  # Pass this as the `extra` argument of a logging call to print the message in bold.


class ConsoleHandler(logging.Handler):
    """Prints records on the shared Rich console, with warnings and errors in yellow."""

    def emit(self, record: logging.LogRecord) -> None:
        from segcore.render.terminal import console  # Importing rich would slow `import segcore`.

        default_style = "yellow" if record.levelno >= logging.WARNING else None
        console.print(self.format(record), style=getattr(record, "style", default_style), soft_wrap=True)


def configure_logger() -> None:
    """Give the ``segcore`` logger its default handler and level, unless the application has configured it."""
    logger = logging.getLogger("segcore")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(ConsoleHandler())
        logger.propagate = False

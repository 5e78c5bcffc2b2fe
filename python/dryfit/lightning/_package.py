"""Lightning, under whichever of its two names is installed."""

try:
    import lightning.pytorch as pl
except ModuleNotFoundError as missing:
    try:
        import pytorch_lightning as pl  # type: ignore[no-redef]
    except ModuleNotFoundError:
        raise missing from None

__all__ = ["pl"]

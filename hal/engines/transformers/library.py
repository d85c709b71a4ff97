"""Import transformers, which is optional, and refuse a release that is too old."""

from typing import Any

from hal import HalError

# Older releases compute some Mamba2 models wrongly: their output's norm, or their step's limit.
_OLDEST = "5.25"


def import_transformers() -> Any:
    remedy = f"pip install 'transformers>={_OLDEST}'"
    try:
        import transformers
        from packaging.version import Version
    except ImportError as error:
        raise HalError(
            f"generating needs transformers ({error}); install it with: {remedy}"
        ) from error
    if Version(transformers.__version__) < Version(_OLDEST):
        raise HalError(
            f"transformers {transformers.__version__} computes some models wrongly; "
            f"upgrade it with: {remedy}"
        )
    return transformers

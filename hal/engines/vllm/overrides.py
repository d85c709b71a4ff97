"""Checking that what hal overrides still exists in vLLM.

If vLLM renames a hook, Python ignores the override of the old name, and results can be wrong with
no error. So each one is marked `@override`, and checked when its class is defined.
"""

from typing import Any, TypeVar

from hal import HalError

C = TypeVar("C", bound=type)


def extends_vllm(cls: C) -> C:
    """Refuse a class with an `@override` of a name that none of its bases from vLLM has."""
    theirs = [base for base in cls.__mro__ if base.__module__.startswith("vllm.")]
    for ours in (base for base in cls.__mro__ if base not in theirs):
        for name, member in vars(ours).items():
            if is_override(member) and not any(hasattr(base, name) for base in theirs):
                raise _missing(theirs[0], name)
    return cls


def is_override(member: Any) -> bool:
    return getattr(getattr(member, "__func__", member), "__override__", False) is True


def replace_attribute(owner: Any, name: str, value: Any) -> None:
    """Set an attribute of one of vLLM's objects, which must have it already."""
    if not hasattr(owner, name):
        raise _missing(type(owner), name)
    setattr(owner, name, value)


def _missing(owner: type, name: str) -> HalError:
    return HalError(
        f"hal overrides {owner.__name__}.{name}, which this vLLM does not have. Install a release "
        "of vLLM that hal supports, or unset HAL_VLLM."
    )

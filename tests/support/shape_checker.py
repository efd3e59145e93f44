"""A type checker for jaxtyping's import hook. It checks only shapes and dtypes, and accepts NumPy and JAX arrays."""

import functools
import inspect
import types
import typing

import jaxtyping


@functools.cache
def _get_array_types(annotation):
    """Returns the jaxtyping types in `annotation`, each changed to accept any array class."""
    if isinstance(annotation, types.UnionType):
        return tuple(array_type for member in typing.get_args(annotation) for array_type in _get_array_types(member))
    if isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray):
        return (annotation.dtype[typing.Any, annotation.dim_str],)
    return ()


def _check_value(name, value, annotation):
    if typing.get_origin(annotation) is tuple and type(value) is tuple:
        for element, element_annotation in zip(value, typing.get_args(annotation), strict=False):
            _check_value(name, element, element_annotation)
    elif isinstance(annotation, type | types.UnionType):
        array_types = _get_array_types(annotation)
        if array_types and hasattr(value, "shape") and not isinstance(value, array_types):
            raise TypeError(f"{name} is {value.dtype}{list(value.shape)}; expected {array_types[0].__name__}.")


def check_shapes(function):
    """Decorates `function` so that it checks its array arguments and its result against their annotations."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            _check_value(name, value, signature.parameters[name].annotation)
        result = function(*args, **kwargs)
        _check_value("The result", result, signature.return_annotation)
        return result

    return wrapper

"""Whatever a package exports has a docstring for an editor to show, as have its methods and properties."""

import inspect
from importlib import import_module

import pytest

PACKAGES = ["anonymize", "client", "client.files", "client.images", "client.metrics", "services", "simulator"]


def is_documented(item):
    """Dataclasses and named tuples make one up from their fields, which does not count."""
    return bool(item.__doc__) and not item.__doc__.startswith(f"{getattr(item, '__name__', '')}(")


def public_items(package):
    for name in package.__all__:
        item = getattr(package, name)
        if inspect.isclass(item) or inspect.isfunction(item):
            yield name, item
        if inspect.isclass(item):
            fields = getattr(item, "__dataclass_fields__", {})
            ours = [base for base in item.__mro__ if base.__module__.startswith("veilsearch.")]
            for member in {member for base in ours for member in vars(base)} - fields.keys():
                value = getattr(item, member)
                if not member.startswith("_") and (inspect.isroutine(value) or isinstance(value, property)):
                    yield f"{name}.{member}", value


@pytest.mark.parametrize("package", PACKAGES)
def test_no_public_name_lacks_a_docstring(package):
    items = dict(public_items(import_module(f"veilsearch.{package}")))
    assert items
    assert [name for name, item in items.items() if not is_documented(item)] == []

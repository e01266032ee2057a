"""The keyword arguments that an editor offers are those that the schemes take."""

from veilsearch.client.options import QueryOptions, SchemeOptions
from veilsearch.client.schemes import SCHEMES, scheme_class


def test_the_typed_options_are_those_of_the_registered_schemes():
    fields = {field for name in SCHEMES for field in scheme_class(name).options_type.__struct_fields__}
    assert SchemeOptions.__optional_keys__ == fields


def test_the_typed_options_of_a_query_are_those_that_some_scheme_lets_it_override():
    fields = {field for name in SCHEMES for field in scheme_class(name).query_options}
    assert QueryOptions.__optional_keys__ == fields

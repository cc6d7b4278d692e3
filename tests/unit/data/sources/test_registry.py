from hffsl.data.sources.registry import get_data_source


def test_get_data_source_returns_omniglot_source_for_omniglot_variant():
    assert get_data_source("omniglot-paper") == get_data_source("omniglot")
    assert get_data_source("omniglot") != get_data_source("photos")

"""These tests run when their folder is named, except those of a machine without the libraries."""


def pytest_ignore_collect(collection_path, config):
    if not any("vendors" in argument for argument in config.args):
        return collection_path.name != "test_vendors_absent.py" or None

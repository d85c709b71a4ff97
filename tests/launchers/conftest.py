"""These tests compile for a minute, so they run only when their folder is named."""


def pytest_ignore_collect(collection_path, config):
    return not any("launchers" in argument for argument in config.args) or None

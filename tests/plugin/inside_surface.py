"""The part of `tests/compat/test_surface.py` that needs SGLang."""

from tests.compat.surface import RELEASES, broken_in


def test_every_released_name_of_the_plugin_remains():
    assert [broken_in(release, plugin=True) for release in RELEASES] == [[]] * len(RELEASES)

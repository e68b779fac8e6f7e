from rematlab.flow import fingerprint


def test_every_pattern_of_sources_names_a_file():
    """A file that moved would drop out of the hash, and its results would never be made again."""
    patterns = {pattern for each in fingerprint._SOURCES.values() for pattern in each}
    assert [one for one in patterns if not any(fingerprint.PACKAGE.glob(one))] == []

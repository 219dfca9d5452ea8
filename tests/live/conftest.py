"""These fixtures serve the tests that govern a service behind a real HAProxy."""

import pytest

from support.rack import Rack
from support.site import Site


@pytest.fixture
def open_site(launcher):
    """Give a function that starts a `Site`, which is closed after the test."""
    sites = []

    def make(**options):
        sites.append(Site(launcher, **options))
        return sites[-1]

    yield make
    for site in sites:
        site.close()


@pytest.fixture
def site(open_site):
    return open_site()


@pytest.fixture
def rack(launcher, open_site):
    rack = Rack(launcher, open_site)
    yield rack
    rack.close()

"""The status page in a real browser. It is one test, since starting that is most of the cost."""

from joulepace.controller.store.database import open_store

from support.processes import eventually
from support.web import AWKWARD, Scene, Stage, chromium, resize


def test_the_page(varied, tmp_path):
    with chromium(tmp_path / "profile") as browser, Stage(**vars(varied)) as stage:
        page = Page(browser)
        browser.get(stage.url)
        check_the_services(page, varied.snapshot)
        check_the_fleet(page)
        check_a_narrow_window(page)
        loaded = page.run("return performance.getEntriesByType('resource').map(e => e.name)")
        assert {url.startswith(stage.url) for url in loaded} == {True}
        assert browser.get_log("browser") == []
        check_a_large_fleet_without_services(page, stage, tmp_path)
        check_that_a_stall_shows(page, stage)


class Page:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def all(self, selector, what="e.textContent"):
        """In one go, as the page may replace an element at any time."""
        code = f"return [...document.querySelectorAll(arguments[0])].map(e => {what})"
        return self.run(code, selector)


def check_the_services(page, snapshot):
    blog, shop, new = (f"[data-service={name}]" for name in ("blog", "shop", "new"))
    lines = eventually(lambda: page.all(f"{blog} path.value", "e.getAttribute('d')"))
    assert [line.count("H") for line in lines] == [35] * 4
    assert len(page.all(f"{blog} .miss")) == snapshot.details["blog"].tally.missed > 0
    assert "modelled" in page.all(f"{blog} [data-plot=power] figcaption")[0]
    assert page.all(f"{new} svg") == ["No interval yet"] * 4
    first, _, last = page.all(".reason")
    mhz = snapshot.status.services[0].freq_khz // 1000
    assert first == f"Running at {mhz} MHz: the best known for this load."
    assert last == "Waiting: none of its nodes is online."

    assert page.all(f"{blog} .origin") == ["probed", "borrowed", "probed", "probing"]
    assert page.all(f"{blog} td.second-hand", "e.cellIndex") == [2] * 8
    assert set(page.all(f"{blog} td.probe", "e.cellIndex")) == {1, 3, 4}
    assert page.all(f"{blog} th.present") == ["9\N{EN DASH}11"]
    chosen = page.all(f"{blog} td.best", "[e.cellIndex, e.parentNode.firstChild.textContent]")
    learned = snapshot.status.services[0].learned[:3]
    assert [text for _, text in sorted(chosen)] == [f"{e.freq_khz // 1000} MHz" for e in learned]
    assert max(map(float, page.all(f"{shop} td.cell:not(.hot)"))) <= 80
    assert "∞" in page.all(f"{shop} td.hot")

    page.run(
        "document.querySelector('svg').dispatchEvent(new PointerEvent('pointermove', {clientX: 0}))"
    )
    assert page.all(f"{blog} [data-plot=load] .quiet")[0].startswith("8 users on")


def check_the_fleet(page):
    rows = page.all("#nodes tbody tr:not(.remark)", "[...e.cells].map(c => c.textContent)")
    none = "\N{EN DASH}"
    assert [row[:3] for row in rows[:3]] == [
        ["lost", "offline", none],
        ["hot", "throttled", "91 °C"],
        ["odd", "online", none],
    ]
    assert rows[2][5:] == [none, none, "modelled", "0 of 4 lent", none, AWKWARD]
    assert page.all(".remark") == [AWKWARD] * 2
    assert page.all("img, td b") == []
    assert page.all("#workers") == ["Lent to programs: 0 of 4 workers, on 1 node."]
    assert "420 of 1000" in page.all("#runs")[0]


def check_a_narrow_window(page):
    resize(page.browser, 360)
    eventually(lambda: max(page.all("path.value", "e.getBoundingClientRect().right")) < 360)
    assert page.all("html", "e.scrollWidth - e.clientWidth") == [0]


def check_a_large_fleet_without_services(page, stage, folder):
    with open_store(folder / "large.db") as store:
        scene = Scene(store)
        for at in range(300):
            scene.node(f"n{at}")
        scene.fleet.part(scene.fleet.nodes["n299"])
        stage.snapshot = scene.snapshot()
    eventually(lambda: page.all("#summary")[0].startswith("299 of 300 nodes online"))
    assert (page.all("[data-service]"), page.all("#no-service", "e.hidden")) == ([], [False])
    assert page.all("#nodes td:first-child")[:4] == ["n299", "n0", "n1", "n2"]
    assert "first 250 of 300" in page.all("#nodes-note")[0]
    page.browser.find_element("id", "filter").send_keys("N298")
    assert page.all("#nodes td:first-child") == ["n298"]


def check_that_a_stall_shows(page, stage):
    def banner():
        return page.all("#gone:not([hidden])")

    def has_stalled():
        stage.clock_s += 10
        return banner() and "has stalled" in banner()[0]

    eventually(lambda: not banner())
    stage.is_stalled = True
    eventually(has_stalled)
    stage.is_stalled = False
    eventually(lambda: not banner())
    stage.close()
    eventually(lambda: banner() and "does not answer" in banner()[0])
    assert page.all("#nodes td:first-child") == ["n298"]

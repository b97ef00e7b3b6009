"""Puts each test in exactly one suite, by what it needs. A suite is a marker, and a make target runs it."""

import os
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
# A test with several needs goes to the first of them, whose target also installs PostgreSQL.
SUITES = {
    "upgrade": "needs git's history and every lab (make test-upgrade)",
    "browser": "needs Chromium (make test-browser)",
    "kubernetes": "needs the Kubernetes lab, its tools or other projects' manifests (make test-kubernetes)",
    "sagemaker": "needs the SageMaker lab or moto (make test-sagemaker)",
    "ray": "needs Ray (make test-ray)",
    "slurm": "needs the Slurm lab (make test-slurm)",
    "airflow": "needs a deployed Airflow on PostgreSQL (make test-airflow)",
    "slow": "trains, serves or floods on this machine (make test-slow)",
    "quick": "needs only Python packages, and little time (make test)",
}
FIXTURES = {
    "browser": "browser",
    "kubernetes_lab": "kubernetes",
    "published_manifests": "kubernetes",
    "sagemaker_lab": "sagemaker",
    "ray_lab": "ray",
    "slurm_lab": "slurm",
    "airflow": "airflow",
    "fashion_mnist": "slow",
}
# The first that holds a test applies.
FOLDERS = {
    "upgrade": "upgrade",
    "contract/test_serving.py": "slow",
    "integration/browser": "browser",
    "integration/kubernetes": "kubernetes",
    "integration/production": "kubernetes",
    "integration/sagemaker": "sagemaker",
    "integration/ray": "ray",
    "integration/slurm": "slurm",
    "integration/cli": "quick",
    "integration": "slow",
}
# Much of a lab's test is waiting, so it takes three lanes to keep two cores busy. Each has its own Airflow and labs.
# A service takes CPU even while idle. So a lane runs its tests in this order, by their suite and whether they use
# Airflow, and ends each service after the last test that needs it. The first lane would be the longest, so the others
# each end with one folder of the `airflow` suite.
LANES = {
    "first": [("kubernetes", False), ("kubernetes", True), ("airflow", True)],
    "second": [("ray", False), ("ray", True), ("browser", True), ("airflow", "integration/tracking")],
    "third": [
        *[("upgrade", False), ("sagemaker", False), ("quick", False), ("slow", False), ("browser", False)],
        *[("slurm", False), ("slurm", True), ("sagemaker", True), ("airflow", "integration/inside")],
    ],
}
SERVICES = ("airflow", "mlflow", "kubernetes_lab", "ray_lab", "sagemaker_lab", "slurm_lab")
_LANE = pytest.StashKey[str]()
_LAST_USER_OF = pytest.StashKey[list]()


def suite_of_folder(path: Path) -> str:
    for folder, suite in FOLDERS.items():
        if path.is_relative_to(TESTS / folder):
            return suite
    return "quick"


def _fixtures_of(item: pytest.Item) -> set[str]:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    # A parameter is listed among the fixtures, though it only shares its name with one.
    fixtures = set(item.fixturenames) - set(parameters)
    if "lab" in parameters:
        fixtures.add(f"{parameters['lab']}_lab")
    return fixtures


def suite_of(item: pytest.Item) -> str:
    marked = {marker.name for marker in item.iter_markers()} & set(SUITES)
    needs = {suite_of_folder(item.path), *marked, *(FIXTURES.get(name) for name in _fixtures_of(item))}
    suite = next(name for name in SUITES if name in needs)
    if marked - {suite}:
        raise pytest.UsageError(f"{item.nodeid} belongs to the suite {suite}. Remove its mark for any other.")
    return suite


def pytest_configure(config):
    for suite, meaning in SUITES.items():
        config.addinivalue_line("markers", f"{suite}: {meaning}")
    config.addinivalue_line("markers", "service: any test that `make test-fast` leaves out")


def pytest_ignore_collect(collection_path, config):
    """The labs' files import packages that `make test` does not install."""
    wants_only_quick = config.option.markexpr in ("quick", "not service")
    holds_quick = suite_of_folder(collection_path) == "quick" or collection_path == TESTS / "integration"
    if wants_only_quick and not holds_quick:
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # By file, so that none sets its own fixtures up twice.
    using_airflow = {(item.path, suite_of(item)) for item in items if "airflow" in _fixtures_of(item)}
    lane_of = {step: lane for lane, steps in LANES.items() for step in steps}

    def step_of(item):
        suite = suite_of(item)
        of_folder = suite, os.path.relpath(item.path.parent, TESTS)
        return of_folder if of_folder in lane_of else (suite, (item.path, suite) in using_airflow)

    items.sort(key=lambda item: list(lane_of).index(step_of(item)))
    for item in items:
        suite = suite_of(item)
        item.add_marker(suite)
        if suite != "quick" or item.path.is_relative_to(TESTS / "integration"):
            item.add_marker("service")
        item.stash[_LANE] = lane_of[step_of(item)]
        item.add_marker(pytest.mark.xdist_group(item.stash[_LANE]))


def pytest_collection_finish(session):
    has_lanes = hasattr(session.config, "workerinput")
    last_users = {}
    for item in session.items:
        for service in _fixtures_of(item).intersection(SERVICES):
            last_users[service, has_lanes and item.stash[_LANE]] = item
    for (service, _), item in last_users.items():
        item.stash.setdefault(_LAST_USER_OF, []).append(service)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    yield
    # A file's own fixtures may still need the service for their teardown.
    services = item.stash.get(_LAST_USER_OF, [])
    if nextitem and nextitem.path == item.path:
        nextitem.stash.setdefault(_LAST_USER_OF, []).extend(services)
    elif nextitem:
        for service in services:
            for definition in item.session._fixturemanager.getfixturedefs(service, item) or ():
                definition.finish(item._request)

pytest_plugins = ["lossc.tools.pytest_plugin"]


def pytest_addoption(parser):
    parser.addoption(
        "--accept", action="store_true", help="rewrite the snapshots in tests/snapshots"
    )

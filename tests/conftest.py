"""Tests run on four CPU devices, unless PDISCO_TEST_ACCELERATOR is set."""

import gc
import os
import shutil
from pathlib import Path

import jax
import pytest
from hypothesis import settings

if not os.environ.get("PDISCO_TEST_ACCELERATOR"):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    # Tiny models spend their time compiling. Tests marked `optimised` get the compiler that users get.
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"

gc.set_threshold(100_000)  # as the command does, since tracing makes many objects that live on

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("accelerator") and not os.environ.get("PDISCO_TEST_ACCELERATOR"):
        pytest.skip("needs a GPU or a TPU: make test-accelerator")
    if not os.environ.get("PDISCO_TEST_ACCELERATOR"):  # Set here, it holds for a module's fixtures too.
        jax.config.update("jax_disable_most_optimizations", not item.get_closest_marker("optimised"))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests leave the user's cache alone, and share the programs that they compile."""
    os.environ["PDISCO_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    base = tmp_path_factory.getbasetemp()
    compiled = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    for name, value in (
        ("compilation_cache_dir", str(compiled)),
        ("persistent_cache_min_compile_time_secs", 0),
    ):
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)  # for the processes that tests start


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("PDISCO_TEST_DATA")):
        pytest.skip("needs real images: set PDISCO_TEST_DATA")
    assert Path(folder, "cub10").is_dir(), f"PDISCO_TEST_DATA is {folder}, which holds no test data."
    return Path(folder)


@pytest.fixture
def pdisco(capsys):
    """Runs a command that must succeed, and returns what it printed."""
    from pdisco_jax import cli

    def run(*words):
        capsys.readouterr()
        status = cli.main([str(word) for word in words])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    return run


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail with one line, and returns that line."""
    from pdisco_jax import cli

    def run(*words):
        capsys.readouterr()
        status = cli.main([str(word) for word in words])
        printed = capsys.readouterr()
        assert (status, printed.out, len(printed.err.splitlines())) == (1, "", 1), printed.err
        return printed.err

    return run


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser):
    """Opens a file with no network. It must fit the width, and raise no error, dialog or request."""
    faults = []

    def opened(path, width):
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda fault: faults.append(fault))
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield opened
    assert faults == []

"""Rehearses a million allocations and frees, and times their page in headless Chromium."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

ROUNDS = 5
STEPS = 400
SCRIPT = [str(Path(__file__).with_name("roberta.py")), "rehearsed", str(STEPS)]

# Each of these gives milliseconds, with the browser's layout counted in.
LOAD = "performance.getEntriesByType('navigation')[0].loadEventEnd"
SLOWEST = """actions => Math.max(...actions().map(act => {
    const start = performance.now();
    act();
    document.body.getBoundingClientRect();
    return performance.now() - start;
}))"""
MOVES = """() => [...Array(800).keys()].map(clientX => () =>
    document.querySelector('.plot').dispatchEvent(new PointerEvent('pointermove', {clientX})))"""
CLICKS = "() => [...document.querySelectorAll('.switch button, summary')].map(button => () => button.click())"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        page, report = Path(folder, "report.html"), Path(folder, "report.json")
        flags = ["--gpu", "a100-40gb", "--all", "--html", str(page), "--json", str(report)]
        subprocess.run(
            [sys.executable, "-m", "dryfit", "run", *flags, *SCRIPT], check=True, capture_output=True
        )
        timeline = json.loads(report.read_text())["details"]["timelines"][0]
        events = timeline["stride"] * (len(timeline["samples"]) - 1)
        print(f"over {events:,} allocations and frees: a page of {page.stat().st_size / 1e6:.2f} MB")

        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        measures = {
            "load": LOAD,
            "slowest move": f"({SLOWEST})({MOVES})",
            "slowest click": f"({SLOWEST})({CLICKS})",
        }
        times: dict[str, list[float]] = {name: [] for name in measures}
        for _ in range(ROUNDS):
            with browser.new_page() as tab:
                tab.goto(page.as_uri())
                for name, script in measures.items():
                    times[name].append(tab.evaluate(script))
        for name, each in times.items():
            print(f"{name}: {statistics.median(each):.0f} ms ({min(each):.0f} to {max(each):.0f})")


if __name__ == "__main__":
    main()

"""The host's RAM."""

import pytest

MIB, GIB = 1 << 20, 1 << 30

RUNNING_LOSS = """
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(150))).cuda()
    optimizer, total = torch.optim.SGD(model.parameters()), 0
    for _ in range(int(sys.argv[1])):
        loss = model(torch.ones(2, 8, device="cuda")).sum()
        loss.backward()
        optimizer.step()
        total += loss.item() if "mended" in sys.argv else loss
"""


def test_a_running_loss_fills_the_ram(run_warm, script):
    path = script(RUNNING_LOSS)
    report = run_warm("--steps", "8", "--ram", "4GiB", path, "100000").report
    assert (report["verdict"], report["findings"][0]["code"]) == ("unknown", "total += loss.item()")
    # Each layer leaves two nodes and its saved variables, of a few hundred bytes each.
    assert 150 * 500 < report["host_growth_bytes"] < 150 * 5000
    mended = run_warm("--steps", "8", "--ram", "4GiB", path, "100000", "mended").report
    assert (mended["verdict"], mended["host_growth_bytes"]) == ("fits", 0)


def test_unfilled_weights_count_and_values_on_the_card_do_not(run, script):
    path = script("""
        import time
        model = nn.Sequential(*(nn.Linear(16_384, 16_384, bias=False) for _ in range(6))).cuda()
        masks = [torch.ones(16 << 20, dtype=torch.bool).cuda() for _ in range(64)]
        time.sleep(1)
    """)
    result = run("--unprotected", "--ram", "4GiB", path)
    assert result.report["host_peak_bytes"] == pytest.approx(6.5 * GIB, abs=GIB / 2)
    assert (result.status, result.report["findings"][0]["cause"]) == (3, "host-memory")
    assert "large weights" in result.report["findings"][0]["message"]
    assert "does not fit in the machine's RAM" in result.out

import time


def wait_for(condition, what="the condition", timeout_s=90):
    """The first truthy result of `condition`. The deadline is generous, since it only ends a test that has failed."""
    deadline = time.monotonic() + timeout_s
    pause_s = 0.01
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.3, 0.25)
    return result

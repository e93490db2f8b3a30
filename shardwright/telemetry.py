"""Turns off what dependencies would report. docs/operations.md says what each would send."""

import os

SWITCHES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray would otherwise report that reporting is off.
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "DO_NOT_TRACK": "1",
}


def turn_off() -> None:
    """The libraries read these as they load. A value that the user has set stays."""
    os.environ.update({name: off for name, off in SWITCHES.items() if not os.environ.get(name)})

"""A battery for the server: it is unplugged while the file that TEST_BATTERY names exists."""

import os
from pathlib import Path
from types import SimpleNamespace

import psutil

psutil.sensors_battery = lambda: SimpleNamespace(power_plugged=not Path(os.environ["TEST_BATTERY"]).exists())

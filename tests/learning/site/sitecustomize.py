"""A battery for the server: it is unplugged while the file that TEST_BATTERY names exists."""

import os
from pathlib import Path
from types import SimpleNamespace

import psutil

psutil.sensors_battery = lambda: SimpleNamespace(power_plugged=not Path(os.environ["TEST_BATTERY"]).exists())
os.nice = lambda _: 0  # or the other tests would leave a lesson no time

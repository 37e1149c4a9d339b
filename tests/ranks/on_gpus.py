"""Trains each config of a JSON file, stopping and resuming once. One launch serves all, since a launch is slow."""

import json
import sys
from pathlib import Path

import sat

for config in json.loads(Path(sys.argv[1]).read_text()):
    for stop in (2, None):
        sat.train(config | {"exit_interval": stop})

"""Fail at once on an older Python.

An older pip checks requires-python only after the dependencies, and so reports a missing numpy or torch instead.
"""

import os
import platform
import sys

from setuptools import setup

if sys.version_info < (3, 14) and not os.environ.get("PIP_IGNORE_REQUIRES_PYTHON"):
    sys.exit("yolobatch requires Python 3.14, not " + platform.python_version() + ". `make setup` installs it.")
setup()

"""The campaigns of `scripts/soak`."""

import logging

logging.getLogger("stepwell").setLevel(logging.ERROR)  # Or every reopening of a model would warn.

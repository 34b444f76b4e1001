"""Where data comes from: paths, downloads, generated sets, and Python objects."""

from rrl.data.sources.generate import HALFCHEETAH_LOCAL, write_set
from rrl.data.sources.load import absolute_name, is_table, load_dataset, needs_fetching, require_present, stored_bytes
from rrl.data.sources.minari_store import ensure_dataset

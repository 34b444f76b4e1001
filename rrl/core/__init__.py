"""What every layer needs: errors, messages, file storage, and helpers for structured observations."""

from rrl.core.errors import DivergedError, Interrupted, JobsFailed, RankLost, SimulatorCrashed, UserError, require
from rrl.core.messages import (
    cause_of,
    collect_warnings,
    collecting_warnings,
    first_line,
    print_note,
    refuse_or_warn,
    warn,
)
from rrl.core.storage import as_damaged, atomic_write, load_tensors, require_version, save_tensors, sha256, write_text
from rrl.core.text import (
    BOOLEAN_WORDS,
    MISSING_WORDS,
    aligned_rows,
    category_key,
    counted,
    format_names,
    how_process_ended,
    install_line,
    normalize_name,
    shell_argument,
    suggest,
)

"""What every layer needs: errors, messages, file storage, and the kinds of observation and action."""

from rrl.core.errors import (
    DivergedError,
    Interrupted,
    JobsFailed,
    RankLost,
    SimulatorCrashed,
    UserError,
    cause_of,
    first_line,
    require,
)
from rrl.core.messages import (
    aligned_rows,
    collect_warnings,
    how_process_ended,
    install_line,
    listing,
    refuse_or_warn,
    say,
    shell_argument,
    suggest,
    warn,
)
from rrl.core.storage import atomic_write, load_tensors, require_version, save_tensors, sha256, write_text

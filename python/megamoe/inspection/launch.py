"""Runs `megamoe inspect`."""

import json
import sys

from megamoe.inspection.options import Options


def run(options: Options) -> int:
    """The status is 1 if megamoe would refuse the experts, and 2 if there is nothing to report."""
    try:
        from megamoe.inspection import report  # It needs the checkpoint extra, and the other commands do not.

        facts = report.facts_of(options)
    except (ModuleNotFoundError, OSError, ValueError) as error:
        print(f"megamoe inspect: error: {error}", file=sys.stderr)
        return 2
    print(json.dumps(facts, indent=1) if options.json else report.as_text(facts))
    return int(bool(facts["refusals"]))

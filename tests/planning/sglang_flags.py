"""Reports each spelling of SGLang's flags: the setting that it is for, and whether it is a switch.

A program, because importing SGLang's CPU platform changes torch for the whole process.
"""

import argparse
import json
import sys
from pathlib import Path


def main(report_file):
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    actions = parser._option_string_actions.items()
    report = {spelling: (action.dest, action.nargs == 0) for spelling, action in actions}
    Path(report_file).write_text(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])

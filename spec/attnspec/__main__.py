import sys

if not sys.flags.safe_path:
    del sys.path[0]  # the working directory, where a user's tokenize.py would shadow Python's

from attnspec.cli import main

raise SystemExit(main())

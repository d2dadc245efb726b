from attnspec.cli import main

raise SystemExit(main())

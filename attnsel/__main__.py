from attnsel.cli import main

raise SystemExit(main())

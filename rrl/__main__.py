from rrl.cli import main

raise SystemExit(main())

from plimsoll.cli.main import main

raise SystemExit(main())

from etprof.cli import main

raise SystemExit(main())

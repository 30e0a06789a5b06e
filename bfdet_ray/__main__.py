from bfdet_ray.cli import main

raise SystemExit(main())

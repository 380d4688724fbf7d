import sys

from lossc.cli import main

sys.exit(main())

import sys

from tools.compile_check.command import main

sys.exit(main())

import sys

from tools.device_check.command import main

sys.exit(main())

import sys

from pallas_lab.bench.command import keep_freed_memory, main

keep_freed_memory()
sys.exit(main())

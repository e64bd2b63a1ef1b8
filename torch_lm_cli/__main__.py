import sys

from torch_lm_cli import main

sys.exit(main())

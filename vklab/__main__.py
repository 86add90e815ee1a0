import sys

from vklab.cli import main

sys.exit(main())

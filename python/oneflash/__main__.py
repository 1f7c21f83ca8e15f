import sys

from oneflash._cli import main

sys.exit(main())

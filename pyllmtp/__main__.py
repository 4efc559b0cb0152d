import sys

from pyllmtp.cli import main

sys.exit(main())
